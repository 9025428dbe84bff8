import json
import shlex
import shutil

import pytest
import torch

import rdk
from rdk.corpus.builtin import unseen_prompts
from rdk.evaluate import trace
from rdk.evaluate.results import Missed
from rdk.heads.registry import HEADS
from rdk_cli.compare import present
from tests.support import tiny as models
from tests.support.commands import error_of, run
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


@pytest.mark.parametrize(("kind", "tree"), [("looping", "4/1/5"), ("dflash", None)])
def test_the_trace_alone_gives_a_chains_accept_length(bundles, prompts, kind, tree):
    options = dict(tree=tree, decode=True, max_new_tokens=24, heads=["boosted"], device="cpu")
    for row in rdk.compare(bundles(kind), prompts=prompts, **options).results:
        assert row.figures["expected_length"].value == row.figures["accept_length"].value
    assert row.figures["accept_length"].value > 1.2


def test_a_trees_estimate_gives_nothing_for_dropping_the_tail(bundles, prompts):
    class Topmost(rdk.Head):
        bytes_per_step = 1

        def distribution(self, hidden):
            logits = self.logits(hidden, self.weight)
            return logits.where(logits >= logits.topk(8).values[:, -1:], -torch.inf).softmax(-1)

    options = dict(prompts=prompts, heads=[Topmost], max_new_tokens=24, device="cpu")
    full, topmost = (
        row["expected_length"] for row in rdk.compare(bundles("eagle"), **options).rows()
    )
    assert full == topmost > 1.2


def test_rows_are_flat_and_say_where_they_came_from(bundles, prompts):
    bundle = bundles("eagle")
    words = ["compare", bundle.path, "--prompts", prompts, "--head", "pruned", "--head", "sketch"]
    words += ["--batch", 2, "--max-new-tokens", 4, "--json"]
    printed = json.loads(run(*words).stdout)
    assert shlex.split(printed["command"]) == ["rdk", *map(str, words)]
    assert (printed["version"], printed["bundle_hash"]) == (rdk.__version__, bundle.digest)

    comparison = rdk.compare(bundle, prompts=prompts, heads=["pruned"], max_new_tokens=4)
    assert eval(comparison.command).results[1].figures["overlap"] == (
        overlap := comparison.results[1].figures["overlap"]
    )
    full, pruned = comparison.rows()
    assert list(full) == list(pruned) and pruned["bundle_hash"] == bundle.digest
    assert (pruned["overlap"], pruned["overlap_high"]) == (overlap.value, overlap.high)
    rows = comparison.rows(by_category=True)
    assert [row["category"] for row in rows] == [None, NASTY, "a"] * 2
    assert not any(isinstance(cell, dict | list) for row in rows for cell in row.values())


@pytest.mark.parametrize(
    ("returns", "cause"),
    [
        ("None", "it gave None"),
        ("logits", "as logits would be"),
        ("logits.exp()", "a row sums to"),
        ("logits * 0", "a row sums to 0"),
        ("logits.softmax(-1) * float('nan')", "NaN"),
        ("logits[:, :9].softmax(-1)", r"\[3, 9\] for 3 states"),
        ("logits.softmax(-1) * (len(hidden) == 3)", "sums to 0"),  # only on real states
    ],
)
def test_a_head_that_returns_no_distribution(bundles, prompts, tmp_path, returns, cause):
    (file := tmp_path / "mine.py").write_text(
        "import rdk\nclass Mine(rdk.Head):\n    bytes_per_step = 1\n"
        "    def distribution(self, hidden):\n        logits = hidden @ self.weight.T\n"
        f"        return {returns}\n"
    )
    with pytest.raises(rdk.RdkError, match=f"Mine returns no distribution: .*{cause}"):
        rdk.compare(bundles("eagle3"), prompts=prompts, heads=[str(file)], max_new_tokens=4)
    if returns == "logits":
        assert cause in error_of("generate", bundles("eagle").path, "Hi", "--head", file)


def test_a_bundle_from_another_machine(bundles, prompts, tmp_path):
    built = bundles("eagle").about.models
    folder = shutil.copytree(bundles("eagle").path, tmp_path / "bundle")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["models"] |= {"target": "/elsewhere/target", "draft": "/elsewhere/draft"}
    del manifest["files"]["statistics.safetensors"]  # as it is pushed
    (folder / "statistics.safetensors").unlink()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    compare = ["compare", folder, "--prompts", prompts, "--max-new-tokens", 4, "--json"]
    model, draft = ["--model", built.target], ["--draft", built.draft]
    assert error_of(*compare).endswith("with --model")
    assert error_of("generate", folder, "Hi", *model).endswith("with --draft")
    other = models.make_eagle(tmp_path / "other", gain=3)
    assert "built for another drafter" in error_of(*compare, *model, "--draft", other)

    moved = json.loads(run(*compare, *model, *draft).stdout)
    home = rdk.compare(bundles("eagle"), prompts=prompts, max_new_tokens=4).rows()
    assert {row["label"]: row["overlap"] for row in moved["results"]} == {
        row["label"]: row["overlap"] for row in home if row["head"] != "affinity"
    }
    assert "/elsewhere" not in json.dumps(moved)
    answer = rdk.generate(folder, "Hi", model=built.target, draft=built.draft, max_new_tokens=4)
    assert answer.text == rdk.generate(bundles("eagle"), "Hi", max_new_tokens=4).text


def test_the_cache_is_capped_private_and_can_be_cleared(bundles, tmp_path, monkeypatch):
    monkeypatch.setenv("RDK_CACHE", str(tmp_path / "cache"))

    def trace_of(first):
        """The files that are there afterwards."""
        (tmp_path / "one.json").write_text(json.dumps([{"input_ids": [0, first, 9]}]))
        options = dict(prompts=tmp_path / "one.json", heads=["full"], max_new_tokens=4)
        rdk.compare(bundles("eagle"), **options)
        return set(trace.cache_folder().glob("*.safetensors"))

    (first,) = trace_of(500)
    assert first.parent.stat().st_mode & 0o077 == 0
    monkeypatch.setenv("RDK_CACHE_GB", str(2.5 * first.stat().st_size / 1e9))
    (second,) = trace_of(501) - {first}
    assert trace_of(500) == {first, second}
    assert first in (kept := trace_of(502)) and len(kept) == 2 and second not in kept
    assert json.loads(run("cache", "--json").stdout)["bytes"] == 2 * first.stat().st_size

    (mine := first.with_name("notes.txt")).write_text("mine")
    assert "Cleared" in run("cache", "--clear").stdout and list(mine.parent.iterdir()) == [mine]
    monkeypatch.setenv("RDK_CACHE_GB", "0")
    assert not trace_of(500)
    monkeypatch.setenv("RDK_CACHE_GB", "lots")
    assert "RDK_CACHE_GB must be a number" in error_of("cache")


def test_progress_moves_while_a_long_prompt_is_read(bundles, tiny, tmp_path):
    bundle, calls = bundles("eagle3"), []
    (tmp_path / "long.txt").write_text(text := "the " * 150)

    def told(stage):
        return [(done, total) for name, done, total in calls if name == stage]

    options = dict(max_new_tokens=2, progress=lambda *call: calls.append(call))
    rdk.compare(bundle, prompts=tmp_path / "long.txt", heads=["full"], **options)
    rdk.generate(bundle, text, **options)
    rdk.build(tiny.target, tmp_path / "out", tokens=144, progress=options["progress"])
    length = told("Reading the prompt")[0][1]
    for stage in ("Running the target", "Reading the prompt"):  # once for each of 7 layers
        assert len({done for done, _ in told(stage) if 0 < done <= length}) >= 7
    for stage in ("Running the target", "Reading the prompt", "Writing text"):
        assert len({total for _, total in told(stage)[1:]}) == 1  # all was foreseen, and done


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


def test_text_stays_text_in_the_terminal_json_and_report(bundles, prompts, tmp_path, capsys):
    comparison = rdk.compare(bundles("eagle"), prompts=prompts, max_new_tokens=8, device="cpu")
    comparison.results[1].missed = [Missed(5, NASTY, 2)]
    present(comparison, False, tmp_path / "report.html")
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and shown.count(NASTY.replace("\x1b", "\\x1b")) == 2
    present(comparison, True, None)
    assert json.loads(capsys.readouterr().out)["results"][1]["missed"][0]["text"] == NASTY


def test_every_turn_is_a_prompt_and_a_conversation_is_one_sample(bundles, tiny, tmp_path):
    roles = ["user", "assistant"] * 10
    turns = [{"role": role, "content": f"Turn {n}"} for n, role in enumerate(roles)]
    (file := tmp_path / "talk.json").write_text(json.dumps([{"messages": turns}]))
    with pytest.warns(rdk.RdkWarning, match="to rely on: 1 conversation and"):
        found = rdk.compare(bundles("eagle"), prompts=file, heads=["pruned"], max_new_tokens=4)
    assert found.settings["prompts"] == 10 and found.results[1].figures["retention"].rough
