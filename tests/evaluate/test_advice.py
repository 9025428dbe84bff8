"""The recommendation. Where a test needs times, it gives them."""

import json
import re
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import GPT2Config

import rdk
from rdk.drafters.kinds import TreeShape
from rdk.evaluate import speed, timer
from rdk.evaluate.advice import recommend
from rdk.evaluate.cards import Card
from rdk.evaluate.cycle import Cycle
from rdk.evaluate.results import Row, fill_figures
from rdk.models.stack import Stack
from rdk.output_layer import OutputLayer
from rdk.serving.lines import Lines
from rdk.store.manifest import Models
from tests.support.commands import run

# 900 µs and the head's time.
CYCLE = Cycle(Card("a card", 1, 1e9, 0), Stack(1, 0, 900), Stack(1, 0, 0), TreeShape(1, 1, 2))
STEADY = np.ones(9)
FULL = ("full", [600] * 40, 100 * STEADY)


@pytest.fixture
def judge(bundles):
    def judge(*settings):
        """From each head, its hits in 1,000 positions for each of 40 prompts, and its times."""
        rows = [Row(head, None, 9, timings=list(times)) for head, _, times in settings]
        positions = {"positions": np.full(40, 1000.0)}
        sums = [positions | {"agreement": np.array(hits, float)} for _, hits, _ in settings]
        over_full = speed.Speed(CYCLE, "agreement", rows[0]).over_full
        drawn = fill_figures(rows, sums, ["all"] * 40, "agreement", over_full)
        lines = Lines(bundles("eagle"), "1/1/2")
        return rows, recommend(rows, [own["speedup"] for own in drawn], CYCLE, "text", lines)

    return judge


def test_intervals_are_paired_and_never_a_point(judge):
    hits = np.array([400, 800] * 20)
    rows, _ = judge(("full", hits, STEADY), ("pruned", hits / 2, STEADY), ("sketch", hits, STEADY))
    full, halved, same = (row.figures for row in rows)
    assert (halved["retention"].low, halved["retention"].high) == pytest.approx((50, 50), abs=0.05)
    assert same["retention"].low < 100 == same["retention"].value < same["retention"].high
    width = full["agreement"].high - full["agreement"].low
    assert width == pytest.approx(2 * 1.96 * 20 / 40**0.5, rel=0.1)


def test_the_turns_of_a_conversation_do_not_narrow_an_interval():
    def width(turns):
        hits, rows = np.repeat([400.0, 800.0] * 10, turns), [Row("full", None, 9)]
        sums = [{"agreement": hits, "positions": np.full(len(hits), 1000.0)}]
        conversations = [index // turns for index in range(len(hits))]
        fill_figures(rows, sums, [""] * len(hits), "agreement", conversations=conversations)
        return rows[0].figures["agreement"].high - rows[0].figures["agreement"].low

    assert width(9) == pytest.approx(width(1), rel=0.01)


def test_a_setting_is_recommended_only_if_it_pays(judge):
    harmful = ("pruned", [300] * 40, 25 * STEADY)
    chosen = judge(FULL, harmful, ("sketch", [600] * 40, 20 * STEADY))[1]
    assert (chosen.setting, chosen.slower) == ("sketch", ["pruned"])
    assert chosen.speedup == pytest.approx(1000 / 920)
    assert str(chosen).startswith("Recommended for a card at batch 1: sketch, at an estimated 1.09")
    assert "keep the full head" in str(judge(FULL, harmful)[1])
    in_doubt = judge(FULL, ("sketch", [200, 1000] * 20, 80 * STEADY))[1]
    assert (in_doubt.setting, in_doubt.promising) == ("full", "sketch")


def test_timing_that_spreads_gives_no_verdict(judge):
    for times in (
        [60, 70, 80, 80, 80, 110, 120, 130, 140],
        [140, 130, 120, 120, 120, 90, 80, 70, 60],
    ):
        chosen = judge(FULL, ("sketch", [600] * 40, times))[1]
        assert (chosen.setting, chosen.slower) == ("full", [])
    assert judge(FULL, ("sketch", [600] * 40, [80] * 8 + [900]))[1].setting == "sketch"


def test_waiting_for_a_core_is_not_a_heads_time(tmp_path, monkeypatch):
    """By a made-up clock, a step takes 5 ms, of which others had the core for 3."""
    steps, file = [], tmp_path / "schedstat"

    def step():
        steps.append(1)
        file.write_text(f"7 {3_000_000 * len(steps)} 7\n")

    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: 5e-3 * len(steps)))
    for scheduler, expected in ((file, 2000), (tmp_path / "not-linux", 5000)):
        monkeypatch.setattr(timer, "_SCHEDULER", scheduler)
        assert timer.rounds([step], torch.device("cpu"), 0) == [pytest.approx([expected] * 9)]


def test_a_tie_goes_to_the_simpler_head(judge):
    sketch = ("sketch", [600] * 40, 20 * STEADY)
    assert judge(FULL, ("boosted", [600] * 40, 15 * STEADY), sketch)[1].setting == "sketch"
    assert judge(FULL, ("boosted", [700] * 40, 25 * STEADY), sketch)[1].setting == "boosted"


def test_launches_bound_a_small_model_on_a_gpu(tiny, tmp_path, monkeypatch):
    """SmolLM2-135M's shape, whose heads take 103 and 18 µs on an H100. By bytes that is 1.6×."""
    sizes = dict(hidden_size=576, intermediate_size=1536, vocab_size=49152, model_type="llama")
    sizes |= dict(num_attention_heads=9, num_key_value_heads=3)
    for name, layers in (("target", 30), ("draft", 1)):
        (tmp_path / name).mkdir()
        config = json.dumps(sizes | {"num_hidden_layers": layers})
        (tmp_path / name / "config.json").write_text(config)
    monkeypatch.setattr(speed, "_card", lambda *_: Card.named("H100"))
    models = Models(str(tmp_path / "target"), str(tmp_path / "draft"), "EAGLE")
    output = OutputLayer.of(torch.ones(1, 1))
    cycle = speed.cycle_of(models, TreeShape(5, 8, 64), 1, 256, output)
    assert 1 < cycle.whole(103) / cycle.whole(18) < 1.01


@pytest.fixture
def timed(monkeypatch):
    """Sets the time of the full head, where all others take a millisecond."""

    def timed(full):
        def rounds(steps, *_):
            return [[full] * 9] + [[1e3] * 9] * (len(steps) - 1)

        monkeypatch.setattr(speed, "rounds", rounds)

    monkeypatch.setattr(speed, "_card", lambda *_: Card("a card", 1e4, 1e5))
    return timed


def test_build_show_and_compare_give_one_recommendation(bundles, tiny, tmp_path, timed):
    models, out = bundles("eagle").about.models, tmp_path / "out"
    words = [models.target, "--draft", models.draft, "--data", tiny.data, "--tokens", 3000]
    timed(10)
    built = run("build", *words, "--out", out).stdout
    advice = built[built.index("Recommended") :]
    assert advice.startswith("Recommended for a card at batch 1: keep the full head")
    assert run("show", out).stdout.endswith(advice)

    timed(1e5)
    words = ["compare", out, "--limit", 16, "--max-new-tokens", 32, "--batch", 4, "--json"]
    compared = json.loads(run(*words, "--size", 300, "--tree", "2/1/3").stdout)
    chosen = compared["recommendation"]
    assert compared["advice"].startswith("Recommended for a card at batch 4: sketch")
    assert (chosen["setting"], chosen["batch"]) == (compared["recommended"], 4)
    shown = run("show", out).stdout
    assert compared["advice"] in shown and "keep the full head" not in shown
    assert all(text in shown for text in chosen["flags"].values())
    assert json.loads(run("show", out, "--json").stdout)["recommendation"] == chosen

    result = run("compare", out, "--head", "sketch", "--limit", 1, "--max-new-tokens", 16)
    assert re.search(r"sketch, at an estimated [\d.]+× the full .* to rely on\.\n", result.stdout)

    timed(10)
    result = run("compare", out, "--limit", 1, "--max-new-tokens", 4)
    assert "too small a sample to rely on: 1 prompt and 4 tokens" in result.stderr
    assert "at batch 1: keep the full" in result.stdout
    assert run("show", out).stdout == shown  # too little to overrule it
    assert "No setting has been timed" in run("show", shutil.copytree(out, tmp_path / "b")).stdout


def test_the_commands_write_the_map_that_was_compared(bundles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = Lines(bundle := bundles("eagle"), "3/1/4")
    cut, serve = map(shlex.split, lines.commands(Row("pruned", "var", 300))["SGLang"])
    run(*cut[1:])
    ids = torch.load(serve[serve.index("--speculative-token-map") + 1])
    assert ids == rdk.write_map(bundle, tmp_path / "own.pt", size=300, by="var")
    assert serve[serve.index("--speculative-num-steps") + 1] == "3"

    (line,) = lines.commands(Row("mean-row", "freq", bundle.about.settings.size))["vLLM"]
    assert json.loads(shlex.split(line)[-1])["rdk"] == {
        "head": str(bundle.path),
        "method": "mean-row",
        "token_map": str(bundle.path / "indices_to_keep_by_tokenizer_freq.pt"),
    }
    (line,) = lines.commands(Row("full", None, 9))["SGLang"]
    assert line.endswith("--speculative-num-draft-tokens 4")


def test_a_config_that_only_transformers_reads(tmp_path):
    GPT2Config(n_layer=3, n_embd=64, n_head=2).save_pretrained(tmp_path)
    output = OutputLayer.of(torch.ones(100, 64))
    with pytest.warns(rdk.RdkWarning, match="layers of the usual proportions"):
        cycle = speed.cycle_of(Models(str(tmp_path)), TreeShape(3, 1, 4), 1, 64, output)
    assert (cycle.target.layers, cycle.target.weights - cycle.drafter.weights) == (3, 6400)
