import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

import rdk
from rdk.corpus.builtin import unseen_prompts
from rdk.evaluate import trace
from rdk.evaluate.advice import CycleModel, advise
from rdk.evaluate.results import Missed, Row, fill_figures
from rdk.heads.registry import HEADS
from rdk_cli.compare import present
from tests.support import tiny as models
from tests.support.commands import run
from tests.support.damage import zero_half
from tests.support.decoding import decoded, decoder_for, plain_greedy

PROMPTS = [[0, 500, 600], [0, 700, 800, 900, 1000], [0, 1100]]
NASTY = "</td><script>alert(1)</script>[bold red]$x$\x1b[2J"


@pytest.fixture
def prompts(tmp_path):
    records = [
        {"input_ids": ids, "category": category}
        for ids, category in zip(PROMPTS, ["a", "a", NASTY], strict=True)
    ]
    (tmp_path / "prompts.json").write_text(json.dumps(records))
    return tmp_path / "prompts.json"


@torch.no_grad()
def test_figures_equal_a_direct_computation(bundles, prompts, tmp_path):
    bundle, hot = bundles("small"), list(range(0, 4096, 2))
    torch.save(hot, tmp_path / "even.pt")
    words = [
        "--prompts",
        prompts,
        "--head",
        "pruned",
        "--map",
        tmp_path / "even.pt",
        "--max-new-tokens",
        20,
    ]
    full, row = json.loads(run("compare", bundle.path, *words, "--json", "--device", "cpu").stdout)[
        "results"
    ]

    decoder, answers = decoder_for(bundle.path), plain_greedy(bundle, PROMPTS, [20] * 3)
    target, draft = (
        torch.cat(
            [
                lm.model(torch.tensor([ids + answer[:-1]])).logits[0, -20:]
                for ids, answer in zip(PROMPTS, answers, strict=True)
            ]
        )
        for lm in (decoder.target, decoder.drafter.lm)
    )
    p, best = target.softmax(-1), target.argmax(-1)
    q = draft.index_fill(1, torch.arange(1, 4096, 2), -torch.inf).softmax(-1)
    agreement = (q.argmax(-1) == best).float().mean()
    expected = {
        "agreement": agreement,
        "retention": agreement / (draft.argmax(-1) == best).float().mean(),
        "overlap": p.minimum(q).sum(1).mean(),
        "recall": (q.topk(8).indices == best[:, None]).any(1).float().mean(),
        "target_cold_mass": p[:, 1::2].sum(1).mean(),
    }
    assert {name: row[name] for name in expected} == pytest.approx(
        {k: 100 * float(v) for k, v in expected.items()}, abs=1e-3
    )
    assert (row["head"], row["size"], row["cost"], full["retention"]) == ("pruned", 2048, 0.5, 100)
    assert (
        row["cold_mass"] < 1e-3
        and row["missed"]
        and all(token["id"] % 2 for token in row["missed"])
    )
    assert row["retention_interval"][0] <= row["retention"] <= row["retention_interval"][1]


@pytest.mark.parametrize("kind", ["eagle", "eagle3"])
def test_decode_measures_the_decoders_accept_length(bundles, prompts, kind):
    comparison = rdk.compare(
        bundles(kind), prompts=prompts, decode=True, max_new_tokens=24, device="cpu"
    )
    assert [row.head for row in comparison.results] == (
        list(HEADS)[:-2] if kind == "eagle" else ["full", "sketch", "boosted"]
    )
    for row in comparison.results:
        cycles = sum(decoded(bundles(kind), row.head, "5/8/64", PROMPTS, [24] * 3)[1])
        assert row.figures["accept_length"].value == pytest.approx(69 / cycles)


def test_a_tie_is_no_agreement(bundles, prompts):
    class Uniform(rdk.Head):
        bytes_per_step = 1

        def distribution(self, hidden):
            return torch.full((len(hidden), self.vocab_size), 1 / self.vocab_size)

    row = rdk.compare(bundles("eagle"), prompts=prompts, heads=[Uniform], device="cpu").results[1]
    assert row.figures["agreement"].value == row.figures["recall"].value == 0


def test_under_sampling_retention_compares_overlap(bundles, prompts):
    options = dict(
        heads=["pruned"],
        sampling=rdk.Sampling(0.8, 0.95),
        decode=True,
        tree="3/1/4",
        max_new_tokens=12,
    )
    full, row = (
        row.figures
        for row in rdk.compare(bundles("sharp"), prompts=prompts, device="cpu", **options).results
    )
    assert row["retention"].value == pytest.approx(
        100 * row["overlap"].value / full["overlap"].value
    )
    assert row["accept_length"].value < full["accept_length"].value


def test_the_trace_is_reused_only_for_the_same_content(tiny, tmp_path, monkeypatch):
    target, prompts = shutil.copytree(tiny.target, tmp_path / "target"), tmp_path / "prompts.txt"
    bundle = rdk.build(
        target,
        tmp_path / "bundle",
        draft=models.make_eagle(tmp_path / "draft"),
        data=tiny.data,
        device="cpu",
    )
    generate, calls = trace.generate, []
    monkeypatch.setattr(trace, "generate", lambda *a, **k: calls.append(1) or generate(*a, **k))

    def runs_the_target(source=prompts, **options):
        calls.clear()
        rdk.compare(
            bundle, prompts=source, **dict(heads=["full"], max_new_tokens=4, device="cpu") | options
        )
        return len(calls)

    prompts.write_text("one\ntwo\n")
    assert runs_the_target() == 1
    assert (
        runs_the_target(
            shutil.copy(prompts, tmp_path / "moved.txt"), heads=["prior"], sizes=[300, 400]
        )
        == 0
    )
    prompts.write_text("one\nsix\n")
    assert runs_the_target() == 1
    (target / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    assert runs_the_target() == 1
    models.make_eagle(tmp_path / "draft", gain=3)
    with pytest.warns(rdk.RdkWarning, match="has changed since"):
        assert runs_the_target() == 1
    models.make_eagle(tmp_path / "draft")
    models.edit_config(target, rms_norm_eps=0.1)
    assert runs_the_target() == 1
    assert runs_the_target(sampling=rdk.Sampling(1)) == 1
    for file in trace.cache_folder().iterdir():
        zero_half(file)
    assert (runs_the_target(), runs_the_target()) == (1, 0)


def test_warns_of_prompts_from_the_calibration_text(bundles, tiny, tmp_path):
    fresh = [document.content[0]["content"] for document in unseen_prompts()]
    (tmp_path / "prompts.json").write_text(json.dumps(fresh + sorted(tiny.texts, key=len)[-3:]))
    with pytest.warns(rdk.RdkWarning, match="3 of the 131 prompts overlap"):
        rdk.compare(
            bundles("eagle"),
            prompts=tmp_path / "prompts.json",
            heads=["full"],
            max_new_tokens=1,
            device="cpu",
        )


def judged(*settings):
    """From (hits in 100 positions for each of 40 prompts, microseconds), the full head first."""
    rows = [Row(f"head{i}", None, 9, 1, time) for i, (_, time) in enumerate(settings)]
    sums = [
        {"agreement": np.array(hits, float), "positions": np.full(40, 100.0)}
        for hits, _ in settings
    ]
    fill_figures(
        rows, sums, ["all"] * 40, "agreement", CycleModel(1, 1, "agreement", 100, 900).speedup
    )
    advise(comparison := rdk.Comparison(rows, "agreement", {"target": "t"}))
    return comparison


def test_intervals_are_paired_and_of_the_right_width():
    full, row = (row.figures for row in judged(([40, 80] * 20, 100), ([20, 40] * 20, 100)).results)
    assert (row["retention"].low, row["retention"].high) == pytest.approx((50, 50))
    assert full["agreement"].high - full["agreement"].low == pytest.approx(
        2 * 1.96 * 20 / 40**0.5, rel=0.1
    )


def test_recommends_a_setting_only_if_it_pays():
    full, harmful = ([60] * 40, 100), ([30] * 40, 25)
    chosen = judged(full, harmful, ([60] * 40, 20))
    assert chosen.recommended == "head2" and "slower with: head1" in chosen.advice
    assert chosen.results[2].figures["speedup"].value == pytest.approx(1000 / 920)
    assert judged(full, harmful).recommended is None
    assert "keep the full head" in judged(full, ([0, 100] * 20, 20)).advice  # a gain, but in doubt


def test_text_stays_text_in_the_terminal_json_and_report(bundles, prompts, tmp_path, capsys):
    comparison = rdk.compare(bundles("eagle"), prompts=prompts, max_new_tokens=8, device="cpu")
    comparison.results[1].missed = [Missed(5, NASTY, 2)]
    present(comparison, False, tmp_path / "report.html")
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and shown.count(NASTY.replace("\x1b", "\\x1b")) == 2
    present(comparison, True, None)
    assert json.loads(capsys.readouterr().out)["results"][1]["missed"][0]["text"] == NASTY

    tags, links, text = [], [], []

    class Page(HTMLParser):
        handle_data = staticmethod(text.append)

        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name.endswith(("src", "href")))

    Page().feed((tmp_path / "report.html").read_text())
    assert tags.count("svg") == 3 and "script" not in tags and all(link[0] == "#" for link in links)
    assert (
        sum("<script>alert(1)</script>" in piece for piece in text) == 3
    )  # a column, a tick, a token
