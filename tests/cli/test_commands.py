import json
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from rich.console import Console

import rdk
from rdk.sglang.flags import FLAGS
from rdk_cli import generate
from tests.support.commands import RDK, error_of, run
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
        flag in shown
        for flag in ["--speculative-token-map", *(flag.name for flag in FLAGS.values())]
    )


def test_every_public_name_has_a_docstring_that_someone_wrote():
    """A dataclass with none makes one up from its signature."""
    for name in rdk.__all__:
        assert not (getattr(rdk, name).__doc__ or f"{name}(").startswith(f"{name}("), name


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
    vllm, sglang = map(shlex.split, run("show", folder).stdout.splitlines()[-2:])
    assert sglang[-2:] == ["--speculative-rdk-head", str(folder)]
    assert json.loads(vllm[-1]) == {"rdk": {"head": str(folder)}}


MISTAKES = {
    "build {target} --tokens 0 --out {out}": "must be positive",
    "build {target} --tokens 1000000000000 --out {out}": "at most 100,000,000",
    "build {target} --dtype int3 --out {out}": "unknown dtype",
    "build {target} --device gpu --out {out}": "not available",
    "build {target} --size many --out {out}": "not 'many'",
    "build {target} --data nowhere.jsonl --out {out}": "does not exist",
    "build {target} --draft ./nowhere --out {out}": "not a folder",
    "build {target} --engine tgi --out {out}": "unknown engine",
    "build {target} --out {target}": "will not overwrite",
    "build --out {out}": "name the target",
    "build --from-record {target} --out {out}": "not a record",
    "count {target} --data {data} --weight 1 --weight 2 --out {out}": "give one each",
    "merge {bundle} --out {out}": "at least two",
    "show {target}": "not a bundle",
    "map {bundle} --out {out}": "either --size or --coverage",
    "map {bundle} --size 300 --by luck --out {out}": "unknown ranking",
    "probs {bundle} --smoothing -1 --out {out}": "--smoothing must be",
    "convert {data} --format xml --out {out}": "unknown format",
    "check {out} --model {target}": "does not exist",
    "generate {bundle} Hi --head best": "unknown head",
    "generate {bundle} Hi --temperature -1": "0 or more",
    "generate {bundle} Hi --tree 9/999/9999": "at most 64 steps, top-k 64 and 1,024 tokens",
    "compare {bundle} --limit 0": "--limit must be",
    "compare {bundle} --report {target}/config.json": "will not overwrite",
    "bench --num-prompts 3": "--model-path",
    "bench --ablate {bundle} --speculative-token-map a.pt": "chooses each run's head",
}
NOT_IMPORTED = (
    "import atexit, sys\nfrom rdk_cli.main import main\n"
    "atexit.register(lambda: print({'torch', 'transformers', 'numpy'} & set(sys.modules)))\nmain()"
)


@pytest.mark.parametrize("words", [*MISTAKES, "show {bundle}"])
def test_a_mistake_gets_one_line_without_torch_and_so_does_show(bundles, tiny, tmp_path, words):
    given = words.format(bundle=bundles("eagle").path, out=tmp_path / "out", **vars(tiny)).split()
    result = subprocess.run(
        [sys.executable, "-c", NOT_IMPORTED, *given], capture_output=True, text=True
    )
    assert result.stdout.endswith("set()\n") and not list(tmp_path.iterdir())
    assert result.returncode == (words in MISTAKES) == len(result.stderr.splitlines())
    assert MISTAKES.get(words, "") in result.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("build {target} --device cuda:99 --out {out}", "not available"),
        ("build {target} --size 5000 --out {out}", "from 1 to 4,096"),
        ("generate {bundle} Hi --max-new-tokens 5000", "exceed"),
    ],
)
def test_a_mistake_that_only_the_model_shows(bundles, tiny, tmp_path, words, cause):
    words = words.format(target=tiny.target, bundle=bundles("eagle").path, out=tmp_path / "out")
    assert cause in error_of(*words.split()) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words",
    [
        "build {target} --out {out}",
        "count {target} --data {data} --out {out}",
        "merge {bundle} {bundle} --out {out}",
        "map {bundle} --size 300 --out {out}",
        "probs {bundle} --out {out}",
        "convert {bundle} --out {out}",
        "check {bundle} --model {target}",
        "generate {bundle} Hi",
        "compare {bundle}",
        "bench --model-path {target}",
    ],
)
def test_a_first_line_comes_before_torch(bundles, tiny, tmp_path, words):
    script = (
        "import os, sys\nfrom rdk_cli.main import main\n"
        "class Finder:\n"
        "    def find_spec(self, name, *more):\n"
        "        if name in ('torch', 'transformers'): os._exit(7)\n"
        "sys.meta_path.insert(0, Finder())\nmain()"
    )
    given = words.format(bundle=bundles("eagle").path, out=tmp_path / "out", **vars(tiny)).split()
    result = subprocess.run([sys.executable, "-c", script, *given], capture_output=True, text=True)
    assert result.returncode == 7 and result.stderr.endswith("...\n")


def test_generate_colours_accepted_cold_drafts(bundles, monkeypatch):
    monkeypatch.setattr(
        generate, "out", console := Console(record=True, force_terminal=True, markup=False)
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
    assert "symbolic links" in error_of(*words.split())


@pytest.mark.parametrize("allocate", [lambda: torch.empty(1 << 50), lambda: bytearray(1 << 55)])
def test_running_out_of_memory_gets_one_line(bundles, monkeypatch, allocate):
    monkeypatch.setattr(rdk, "generate", lambda *args, **kwargs: allocate())
    assert error_of("generate", bundles("eagle").path, "Hi").startswith("error: out of memory")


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
