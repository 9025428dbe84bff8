"""`rdk bench --ablate`, on an engine whose times the tests make up."""

import json
import random
import re
import shlex
import shutil
from collections import Counter
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import pytest

import rdk
from rdk.serving import benchmark
from rdk.serving.engine import Answer
from rdk.serving.process import Job, run_job
from rdk.serving.race import Race, _student
from tests.support import tiny as models
from tests.support.commands import error_of, run

RECORD = Path(__file__).parents[1] / "fixtures" / "format-1" / "record"
STEADY = (1.0, 1.01, 0.99)


def head_in(flags):
    text = " ".join(Path(flag).name for flag in flags)
    if re.search(r'head(": "| )auto', text):
        return "auto"
    marks = dict(boosted="boosted", sketch="sketch", prior="probs", pruned="indices", full="spec")
    return next((head for head, mark in marks.items() if mark in text), "plain")


@pytest.fixture
def engine(monkeypatch):
    """`engine(sketch=0.5)`: that head's runs take half the time. Returns each run's flags."""

    def install(noise=STEADY, strays=(), **seconds):
        started, wobbles = [], {}

        def run_job(launcher, flags, batches, on_log):
            started.append(flags)
            on_log("the engine speaks")
            if (taken := seconds.get(head := head_in(flags), 1)) is None:
                raise rdk.RdkError("it crashed")
            taken *= next(wobbles.setdefault(" ".join(flags), cycle(noise)))
            cycles = 0 if head == "plain" else 4
            answers = [Answer([ids[0]] * 9, cycles, 8 * taken / 1000) for ids, _ in batches[-1]]
            answers[0] = Answer([1] * 9, cycles) if head in strays else answers[0]
            return Job({"device": "a card"}, taken, answers, {})

        monkeypatch.setattr(benchmark, "run_job", run_job)
        return started

    return install


@pytest.fixture
def ablate(bundles, tiny):
    def call(*words, kind="eagle", prompts=12, code=0):
        workload = ["--dataset-path", tiny.data, "--num-prompts", prompts]
        return run("bench", "--ablate", bundles(kind).path, *workload, *words, code=code)

    return call


def rows_of(printed):
    content = json.loads(printed.stdout)
    return content, {row["label"]: row for row in content["results"]}


def test_a_clear_winner_comes_with_its_figures_and_its_line(engine, ablate, bundles, tmp_path):
    started, results = engine(boosted=0.5, plain=2, strays=["prior"]), tmp_path / "results.jsonl"
    keys = "--api-key", "it's hush", "hush"
    printed = ablate("--json", *keys, "--batch", 4, "--result-filename", results)
    content, rows = rows_of(printed)
    maps = [f"{by} 1,024" for by in ("freq", "var", "blend")]
    labels = [f"pruned, {by}" for by in maps] + [f"prior, {by}" for by in maps[:2]]
    assert list(rows) == ["full", *labels, "sketch", "boosted", "plain"]
    boosted = rows["boosted"]
    assert (boosted["speedup"], boosted["over_plain"]) == pytest.approx((2, 4))
    assert 1.9 < boosted["speedup_interval"][0] < 2 < boosted["speedup_interval"][1] < 2.1
    assert boosted["token_ms"] == pytest.approx(0.5) and len(boosted["throughputs"]) == 3
    assert [row["identical"] for row in rows.values()] == [12, 12, 12, 12, 11, 11, 12, 12, 12]
    assert "on a card, at batch 4. Recommended: boosted, at 2.00×" in content["advice"]
    assert "in the worst row, 11 of 12" in content["advice"]
    (line,) = content["recommendation"]["commands"]["sglang"]
    assert f"--speculative-rdk-head {bundles('eagle').path}" in line
    assert "--max-running-requests 4" in line and "hush" not in printed.stdout

    lines = [json.loads(line) for line in results.read_text().splitlines()]
    assert [line["label"] for line in lines[:18]] == [*rows, *reversed(rows)]
    assert Counter(line["repeat"] for line in lines) == {1: 9, 2: 9, 3: 9} and len(started) == 27
    assert re.search(r"^3 of 27: pruned, var 1,024 \(about \d+ s left\)$", printed.stderr, re.M)
    log = Path(re.search("The engine's log: (.*)", printed.stderr)[1])
    assert log.read_text().count("the engine speaks") == 27 and "speaks" not in printed.stderr
    log.unlink()


@pytest.mark.parametrize(
    ("times", "words", "winner", "said"),
    [
        (dict(sketch=0.95, noise=(1, 1.1, 0.9)), [], None, "by more than the noise"),
        (dict(sketch=0.5), ["--repeats", 1], None, "give --repeats 2 or more"),
        (dict(sketch=0.5), ["--num-prompts", 3], None, "at least 8 prompts, not 3"),
        (dict(sketch=0.8, boosted=0.795), [], "sketch", "simplest in a tie with: boosted"),
        (dict(plain=0.5, sketch=2), [], "plain", "Slower than the full head: sketch."),
        (dict(), ["--extra-request-body", '{"temperature": 1}'], None, "cannot be compared"),
    ],
)
def test_no_winner_is_named_within_the_noise(engine, ablate, tmp_path, times, words, winner, said):
    engine(**times)
    words = [
        "--rows",
        "boosted,sketch",
        "--rows",
        "plain",
        "--engine-log",
        tmp_path / "log",
        *words,
    ]
    content, _ = rows_of(ablate(*words, "--json"))
    assert content["recommended"] == winner and said in content["advice"]
    assert said in ablate(*words, "--report", tmp_path / "report.html").stdout


@pytest.mark.parametrize("name", ["sglang", "vllm"])
def test_the_plain_row_loses_the_drafter_and_keeps_the_rest(engine, bundles, tiny, name):
    started = engine(plain=0.5)
    more = {"sglang": ["--speculative-num-steps=2"], "vllm": ["--spec-tokens", "2"]}[name]
    workload = rdk.Workload(dataset_path=str(tiny.data), num_prompts=8)
    flags = [*more, "--dtype", "float16"]
    comparison = rdk.ablate(bundles("eagle"), flags, workload, engine=name, rows=["plain"])
    assert started[1][1:] == [str(tiny.target), "--dtype", "float16"]
    (line,) = comparison.recommendation.commands[name]
    assert line.startswith(f"{name} serve") and line.endswith(f"{tiny.target} --dtype float16")


USUAL = {
    "sglang": "--speculative-algorithm EAGLE --speculative-draft-model-path DRAFT",
    "vllm": """--speculative-config '{"method": "eagle", "model": "DRAFT"}'""",
}
AUTO = {
    "sglang": "--speculative-rdk-head auto",
    "vllm": """--additional-config '{"rdk": {"head": "auto"}}'""",
}


@pytest.mark.parametrize("winner", ["auto", "plain"])
@pytest.mark.parametrize(
    ("name", "naming"),
    [("sglang", "--model-path "), ("sglang", ""), ("vllm", "--model "), ("vllm", "")],
)
def test_auto_needs_only_the_flags_of_a_server(engine, tiny, tmp_path, name, naming, winner):
    started = engine(**{winner: 0.5})
    flags = shlex.split(f"{naming}{tiny.target} --port 81 {USUAL[name]}")
    words = ["--dataset-path", tiny.data, "--num-prompts", 8, "--engine-log", tmp_path / "log"]
    words += ["--report", tmp_path / "report.html", "--json"]
    content, rows = rows_of(run("bench", "--ablate", "auto", "--engine", name, *flags, *words))
    assert list(rows) == [head_in(flags) for flags in started[:3]] == ["full", "auto", "plain"]
    start = {"sglang": "sglang serve --model-path", "vllm": "vllm serve"}[name]
    rest = f" {USUAL[name]} {AUTO[name]}" * (winner == "auto")
    assert content["recommendation"]["commands"] == {
        name: [f"{start} {tiny.target} --port 81{rest}"]
    }


def test_a_bundle_called_auto_is_a_bundle(engine, bundles, tiny, tmp_path, monkeypatch):
    engine()
    monkeypatch.chdir(tmp_path)
    flags = [str(tiny.target), *USUAL["sglang"].split()]
    workload = rdk.Workload(dataset_path=str(tiny.data), num_prompts=2)
    (tmp_path / "auto").mkdir()
    assert rdk.ablate("auto", flags, workload, repeats=1).bundle_hash is None
    shutil.copytree(bundles("eagle").path, "auto", dirs_exist_ok=True)
    found = rdk.ablate("auto", (), workload, rows=["sketch"], repeats=1)
    assert found.bundle_hash == bundles("eagle").digest
    with pytest.raises(rdk.RdkError, match=r"would take the bundle in \./auto"):
        rdk.ablate("auto", (), workload, rows=["auto"])


def test_auto_says_what_it_lacks(tiny):
    words = ["bench", "--ablate", "auto", "--dataset-path", tiny.data, "--num-prompts", 1]
    assert "name the target with --model-path" in error_of(*words)
    assert "auto needs a drafter" in error_of(*words, tiny.target)
    drafting = [tiny.target, *USUAL["sglang"].split()]
    assert "the rows are full, auto, plain" in error_of(*words, *drafting, "--rows", "pruned")


def test_the_gain_is_also_given_without_the_answers_that_loop(tiny, tmp_path, monkeypatch):
    def run_job(launcher, flags, batches, on_log):
        started.append(batches[-1][0])
        looping = Answer([7] * 41, 10 if head_in(flags) == "auto" else 40)
        return Job({"device": "a card"}, 1, [looping, *[Answer([*range(41)], 20)] * 3], {})

    monkeypatch.setattr(benchmark, "run_job", run_job)
    words = ["bench", tiny.target, *USUAL["sglang"].split(), "--dataset-path", tiny.data]
    words, started = [*words, "--num-prompts", 4, "--engine-log", tmp_path / "log"], []
    said = "24.4% of the answers' tokens. Without those answers, the accept length is 2.00"
    assert said in run(*words).stdout
    published = ["--no-apply-chat-template", "--ignore-eos"]
    content, rows = rows_of(run(*words, "--ablate", "auto", "--rows", "auto", *published, "--json"))
    assert rows["auto"]["retention"] == pytest.approx(100 * 100 / 70)
    assert rows["auto"]["retention_without_loops"] == 100 and content["loops"]["prompts"] == [0]
    assert {*published} < {*shlex.split(content["command"])}
    assert [
        (tiny.tokenizer.decode(ids).endswith("assistant:"), sampling["ignore_eos"])
        for ids, sampling in started[:2]
    ] == [(True, False), (False, True)]


def test_a_row_that_fails_is_not_started_again(engine, ablate, tmp_path):
    started = engine(full=None)
    printed = ablate("--rows", "sketch,plain", "--engine-log", tmp_path / "log", "--json", code=1)
    content, rows = rows_of(printed)
    assert len(started) == 7 and "7 of 7: plain" in printed.stderr
    assert "  it crashed\n2 of 7: sketch" in printed.stderr
    assert rows["full"]["error"] == "it crashed" and rows["sketch"]["over_plain"] == 1
    assert "the full head did not run" in content["advice"]


def test_a_recorded_bundle_runs_only_what_it_has(engine, tiny, tmp_path):
    model = models.make_lm(tmp_path / "model", vocab_size=300)
    bundle = rdk.build_from_record(RECORD, tmp_path / "out", model=model, size=270)
    started, workload = engine(), rdk.Workload(dataset_path=str(tiny.data), num_prompts=2)
    rows = rdk.ablate(bundle, (), workload, repeats=1).results
    assert {"full", "pruned, freq 270", "sketch", "plain"} == {r.label for r in rows}
    assert all(Path(flag).exists() for flags in started for flag in flags if flag.endswith(".pt"))
    engine(pruned=0.5)
    workload = rdk.Workload(dataset_path=str(tiny.data), num_prompts=8)
    found = rdk.ablate(bundle, (), workload, rows=["pruned"])
    assert found.results[1].title == "pruned, freq 270 (99% filler)" and not found.recommended
    assert "nothing but a map of filler beats the full head" in found.advice
    with pytest.raises(rdk.RdkError, match=r"prior cannot run: .* no target-probs\.pt"):
        rdk.ablate(bundle, (), workload, rows=["prior"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--rows fast", "unknown row 'fast'"),
        ("--rows sketch:freq", "takes no map"),
        ("--rows pruned:best", "unknown map 'best'"),
        ("--rows pruned --speculative-algorithm EAGLE3", "has rows of its own"),
        ("--repeats 0", "--repeats must be from 1"),
        ("--batch 2 --max-running-requests 3", "give one of them"),
    ],
)
def test_bad_choices_are_refused_before_any_engine_starts(bundles, words, cause):
    assert cause in error_of("bench", "--ablate", bundles("eagle").path, *words.split())


@pytest.mark.parametrize(
    "prefix", ["", "[rank0]: ", "(Worker pid=7) ERROR 01-01 [core.py:9] ", "(A pid=7) [rank1]: "]
)
def test_the_cause_of_a_crash_is_its_last_error(tmp_path, monkeypatch, prefix):
    log = f"ImportError: harmless\n{prefix}RuntimeError: out of memory\nShutting down"
    (tmp_path / "crashing.py").write_text(f"print({log!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(rdk.RdkError, match=r"^It failed: RuntimeError: out of memory$"):
        run_job(SimpleNamespace(NAME="It", JOB="crashing"), [], [])


def timed(throughput, cycles=(4,) * 12):
    answers = [Answer([0] * 13, count) for count in cycles]
    return rdk.Benchmark(12, 1, 1, 1, 1, 1, throughput, 1, 3, {}, "", [], {}, answers)


def test_luck_seldom_wins_among_many_equal_rows():
    assert [round(_student(0.05, n), 2) for n in (1, 2, 4, 30)] == [12.71, 4.3, 2.78, 2.04]
    draw, wins = random.Random(0), 0
    for _ in range(100):
        race = Race({k: [timed(draw.lognormvariate(0, 0.05)) for _ in range(3)] for k in range(9)})
        wins += race.beats(max(range(9), key=race.throughput), 0)
    assert wins <= 5


def test_a_gain_from_one_prompt_alone_is_within_the_noise():
    steady, lucky = [6] * 12, [1] + [6] * 11
    race = Race({"full": [timed(100, steady)] * 3, "boosted": [timed(107, lucky)] * 3})
    assert not race.beats("boosted", "full")
    assert Race({"full": [timed(100)] * 3, "sketch": [timed(107)] * 3}).beats("sketch", "full")


def test_the_result_of_a_call_names_it_and_no_secret(engine, bundles, tiny):
    engine()
    bundle, workload = bundles("eagle"), rdk.Workload(dataset_path=str(tiny.data), num_prompts=2)
    watchers = dict(on_log=print, on_failure=print)
    found = rdk.ablate(bundle, ["--api-key", "hush"], workload, rows=["plain"], **watchers)
    assert found.command == (
        f"rdk.ablate(bundle={bundle.reference!r}, server_args=['--api-key', 'SECRET'], "
        f"workload={workload!r}, rows=['plain'])"
    )
