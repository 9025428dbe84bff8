"""Answers that loop, and the gain without them."""

import json
import random

import pytest

import rdk
from rdk.evaluate import columns
from rdk.evaluate.loops import Loops, looped_tokens
from rdk.evaluate.trace import Tracer
from tests.support.smol import jsonl

FRESH = list(range(1000, 1200))
ITEM = list(range(11))


@pytest.mark.parametrize(
    ("answer", "looped"),
    [
        ([], 0),
        (FRESH, 0),
        (random.Random(0).choices(range(30), k=2000), 0),
        (FRESH + [7] * 41, 40),
        (FRESH + ITEM * 4 + ITEM[:5], 38),
        (FRESH[:60] * 2, 60),
        ([token for number in FRESH[:5] for token in (number, *ITEM)], 44),  # a numbered list
        (ITEM * 2 + FRESH, 0),  # a phrase, twice
        (FRESH + FRESH[:30], 0),  # a quotation
    ],
)
def test_the_tokens_that_lie_in_loops(answer, looped):
    assert looped_tokens(answer) == looped


def test_a_loop_in_any_run_counts():
    assert Loops.of([FRESH, FRESH], [FRESH, [7] * 200]) == Loops(100 * 199 / 800, [1])


def test_compare_gives_the_gain_without_the_answers_that_loop(bundles, tmp_path, monkeypatch):
    def compare(*firsts):
        file = jsonl(tmp_path, *({"input_ids": [0, 500, first]} for first in firsts))
        options = dict(heads=["pruned"], max_new_tokens=40, device="cpu")
        return rdk.compare(bundles("eagle"), prompts=file, **options)

    def with_a_loop(tracer, prompts, *args):
        for index, trace in traces(tracer, prompts, *args):
            if prompts[index].ids[-1] == 600:
                trace.answer[:] = 9
            yield index, trace

    traces, straight = Tracer.traces, compare(700, 800)
    assert straight.loops == Loops(0, []) and "No answer loops." in columns.explanation(straight)
    monkeypatch.setattr(Tracer, "traces", with_a_loop)
    found = compare(600, 700, 800)
    assert found.loops.share == pytest.approx(100 * 39 / 120)
    row = json.loads(json.dumps(found.to_json()))["results"][1]
    wanted = straight.results[1].figures["retention"].value
    assert row["retention_without_loops"] == pytest.approx(wanted) != row["retention"]
    assert {"speed, no loops", "retention %, no loops"} < {*columns.main_table(found)[0]}
    assert "32.5% of the answers' tokens lie in loops" in columns.explanation(found)
    assert "Every answer loops" in columns.explanation(compare(600))
