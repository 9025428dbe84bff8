import json
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from rich.console import Console

import rdk
from rdk.sglang.flags import described
from rdk_cli import drafting
from tests.support.commands import RDK, run
from tests.support.counting import by_loop, counts_in
from tests.support.decoding import plain_greedy


def test_help_imports_no_torch():
    script = (
        "import sys\nfrom rdk_cli.app import app\n"
        "for words in [], ['build'], ['compare'], ['bench']:\n"
        "    app([*words, '--help'], standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'numpy'} & set(sys.modules)"
    )
    shown = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert all(
        flag in shown for flag in ["--speculative-token-map", *(flag for flag, _, _ in described())]
    )


def test_every_public_name_resolves():
    assert all(getattr(rdk, name).__doc__ for name in rdk.__all__)


def test_count_from_standard_input_then_map_probs_and_show(tiny, tmp_path):
    run(
        "count",
        tiny.target,
        "--data",
        "-",
        "--skip-bad",
        "--out",
        tmp_path / "out",
        stdin=tiny.data.read_text() + "oops\n",
    )
    assert counts_in(rdk.open_bundle(tmp_path / "out")) == by_loop(tiny.tokenizer, tiny.texts)
    assert "1 bad records skipped" in run("show", tmp_path / "out").stdout
    run("map", tmp_path / "out", "--size", "25%", "--format", "d2t", "--out", tmp_path / "map.pt")
    assert torch.load(tmp_path / "map.pt", weights_only=True)["t2d"].sum() == 1024
    run("probs", tmp_path / "out", "--out", tmp_path / "probs.pt")
    assert "no errors" in run("check", tmp_path / "probs.pt", "--model", tiny.target).stdout


def test_generate(bundles, tiny):
    words = [
        "generate",
        bundles("eagle").path,
        "[red]Hi",
        "--max-new-tokens",
        20,
        "--device",
        "cpu",
    ]
    result = json.loads(run(*words, "--json").stdout)
    prompt = tiny.tokenizer.encode("<s>user: [red]Hi</s>\nassistant:")
    assert result["token_ids"] == plain_greedy(bundles("eagle"), [prompt], [20])[0]
    assert result["text"] == tiny.tokenizer.decode(result["token_ids"])
    assert (
        f"mean {result['mean_accept_length']:.2f}, max {result['max_accept_length']}"
        in run(*words).stdout
    )


def test_the_line_to_paste_survives_any_folder_name(bundles, tmp_path):
    folder = shutil.copytree(bundles("eagle").path, tmp_path / "it's [bold]a $(name) :smile:")
    assert shlex.split(run("show", folder).stdout.splitlines()[-1])[-2:] == [
        "--speculative-rdk-head",
        str(folder),
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("build {target} --tokens 0 --out {out}", "must be positive"),
        ("build {target} --tokens 1000000000000 --out {out}", "at most 100,000,000"),
        ("generate {bundle} Hi --tree 9/999/9999", "at most 64 steps, top-k 64 and 1,024 tokens"),
        ("build {target} --dtype int3 --out {out}", "unknown dtype"),
        ("build {target} --device cuda:99 --out {out}", "not available"),
        ("build {target} --size 5000 --out {out}", "from 1 to 4,096"),
        ("build {target} --data nowhere.jsonl --out {out}", "does not exist"),
        ("build --out {out}", "name the target"),
        ("build --from-record {target} --out {out}", "not a record"),
        ("show {target}", "not a bundle"),
        ("generate {bundle} Hi --head best", "unknown head"),
        ("generate {bundle} Hi --temperature -1", "0 or more"),
        ("generate {bundle} Hi --max-new-tokens 5000", "exceed"),
        ("compare {bundle} --report {target}/config.json", "will not overwrite"),
        ("bench --num-prompts 3", "--model-path"),
        ("bench --ablate {bundle} --speculative-token-map a.pt", "chooses each run's head"),
    ],
)
def test_bad_input_gets_one_line(bundles, tiny, tmp_path, words, cause):
    words = words.format(target=tiny.target, bundle=bundles("eagle").path, out=tmp_path / "out")
    (line,) = run(*words.split(), code=1).stderr.strip().splitlines()
    assert line.startswith("error: ") and cause in line
    assert not list(tmp_path.iterdir())


def test_generate_colours_accepted_cold_drafts(bundles, monkeypatch):
    monkeypatch.setattr(
        drafting, "out", console := Console(record=True, force_terminal=True, markup=False)
    )
    words = ["generate", bundles("eagle").path, "Hi", "--max-new-tokens", 20, "--device", "cpu"]
    for head, coloured in (("sketch", True), ("pruned", False)):
        run(*words, "--head", head)
        text = console.export_text(styles=True).rpartition("\x1b[1;35m")[0]  # less the summary
        assert ("\x1b[1;35m" in text) == coloured


@pytest.mark.parametrize(
    "words",
    [
        "show {loop}",
        "count {target} --data {data} --out {loop}",
        "map {bundle} --size 300 --out {loop}",
    ],
)
def test_a_loop_of_links_gets_one_line(bundles, tiny, tmp_path, words):
    (tmp_path / "loop").symlink_to("loop")
    words = words.format(loop=tmp_path / "loop", bundle=bundles("eagle").path, **vars(tiny))
    (line,) = run(*words.split(), code=1).stderr.splitlines()
    assert "symbolic links" in line


@pytest.mark.parametrize("allocate", [lambda: torch.empty(1 << 50), lambda: bytearray(1 << 55)])
def test_running_out_of_memory_gets_one_line(monkeypatch, allocate):
    monkeypatch.setattr(rdk, "open_bundle", lambda path: allocate(), raising=False)
    (line,) = run("show", "any", code=1).stderr.splitlines()
    assert line.startswith("error: out of memory")


@pytest.mark.parametrize("script", ['PYTHONIOENCODING=ascii "$@"', '"$@" >&-', '"$@" | true'])
def test_any_standard_output(bundles, tmp_path, script):
    folder = shutil.copytree(bundles("eagle").path, tmp_path / "żółw")
    result = subprocess.run(["sh", "-c", script, "sh", *RDK, "show", folder], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert (b"sglang serve" in result.stdout) == ("ascii" in script)


@pytest.mark.parametrize("module", ["typer", "torch._C"])
def test_ctrl_c_during_an_import(bundles, module):
    script = (
        "import signal, sys\nfrom rdk_cli.main import main\n"
        "class Finder:\n"
        "    def find_spec(self, name, *more):\n"
        f"        if name == {module!r}: signal.raise_signal(signal.SIGINT)\n"
        "sys.meta_path.insert(0, Finder())\nmain()"
    )
    command = [sys.executable, "-c", script, "generate", bundles("eagle").path, "Hi"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 130 and "Traceback" not in result.stderr
