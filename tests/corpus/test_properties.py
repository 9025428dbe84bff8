"""Seeded: a conversation counts the same in every layout, and no text vanishes without a word."""

import copy
import json
import random
import warnings

import pytest

from rdk import RdkError
from tests.support.smol import STOP, counts_of, jsonl, texts_of
from tests.support.spellings import Answer, spellings

WORDS = ["tide", "ferry", "harbour", "42", "naïve", "潮汐", "x_y", '"so"', "a\nb", "{k}", "🙂"]


def sentence(draw):
    return "The " + " ".join(draw.choices(WORDS, k=draw.randint(1, 6)))


def conversation(draw):
    def answer():
        calls = tuple((f"f{n}", {"q": sentence(draw)}) for n in range(draw.choice([0, 0, 1, 2])))
        text = sentence(draw) * (not calls or draw.random() < 0.5)
        return Answer(text, sentence(draw) * (draw.random() < 0.5), calls)

    return [(sentence(draw), answer()) for _ in range(draw.randint(1, 3))]


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.filterwarnings("error::rdk.RdkWarning")
def test_one_conversation_gives_the_same_counts_in_any_layout(tmp_path, seed):
    rounds = conversation(random.Random(seed))
    expected = []
    for _, (text, thought, calls) in rounds:
        spelt = [json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls]
        expected.append("\n".join(filter(None, [thought, text, *spelt])) + STOP)
    for name, record in spellings(rounds).items():
        assert texts_of(jsonl(tmp_path, record)) == expected, name


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.filterwarnings("error::rdk.RdkWarning")
def test_and_so_do_all_its_turns(tmp_path, seed):
    draw = random.Random(seed)
    rounds = [(sentence(draw), Answer(sentence(draw), sentence(draw))) for _ in range(2)]
    found = [counts_of(jsonl(tmp_path, r), all_turns=True) for r in spellings(rounds).values()]
    assert all(counts == found[0] for counts in found)
    assert found[0].total() > counts_of(jsonl(tmp_path, spellings(rounds)["openai"])).total()


def objects_in(value):
    """Apart from a call's arguments, a tool's result and a rejected answer, which are data."""
    if isinstance(value, dict):
        yield value
        for key, item in value.items():
            is_data = key in ("args", "functionResponse", "non_preferred_output")
            if not is_data and not (key == "input" and value.get("type") == "tool_use"):
                yield from objects_in(item)
    for item in value if isinstance(value, list) else ():
        yield from objects_in(item)


@pytest.mark.parametrize("seed", range(25))
def test_an_unknown_field_with_text_never_vanishes_without_a_word(tmp_path, seed):
    draw = random.Random(seed)
    others = [{"text": "Some text"}, {"input_ids": [5, 6]}, {"prompt": "Why?"}, {"body": "A b"}]
    for original in [*spellings(conversation(draw)).values(), *others]:
        record, name = copy.deepcopy(original), draw.choice(["remark", "afterWord", "x1", "zz_top"])
        text = f"Quite {sentence(draw)} unseen"
        value = draw.choice([text, [text], {"inner": text}, [{"deep": {"deeper": text}}]])
        draw.choice(list(objects_in(record)))[name] = value
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                counts_of(jsonl(tmp_path, record))
                said = " ".join(str(warning.message) for warning in caught)
            except RdkError as error:
                said = str(error)
        assert name in said and "--" in said, record
        settled = counts_of(jsonl(tmp_path, record), ignore=[name])
        assert settled == counts_of(jsonl(tmp_path, original))
