"""Versions of SGLang that RDK was not tested with: copies of this one, under another number."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.decoding import NEW_TOKENS, PROMPTS, plain_greedy
from tests.support.engine import CHAIN, run_engine, speculating

pytestmark = pytest.mark.sglang

SCHEDULER, PROCESSOR = "managers/scheduler.py", "layers/logits_processor.py"
# Each is a file, and what changes in it. SGLang itself works the same after any of them.
NEW_ARGUMENT = (
    SCHEDULER,
    {
        "init_model_worker(self)": "init_model_worker(self, new)",
        "self.init_model_worker()": "self.init_model_worker(new=1)",
    },
)
RENAMED = (SCHEDULER, {"init_model_worker": "load_models"})
RENAMED_IN_THE_WORKER = (PROCESSOR, {"_get_logits": "_logits_of"})
BYPASSED = (PROCESSOR, {"self._get_logits(": "LogitsProcessor._get_logits(self, "})
UNCALLED = (
    SCHEDULER,
    {
        "    def init_model_worker(self):": "    init_model_worker = len\n\n    def load(self):",
        "self.init_model_worker()": "self.load()",
    },
)


@pytest.fixture
def run_in(bundles, tmp_path, monkeypatch):
    def run(change, **flags):
        installed = Path(find_spec("sglang").origin).parent
        shutil.copytree(installed, tmp_path / "sglang", copy_function=os.symlink)
        text = (file := tmp_path / "sglang/srt" / change[0]).read_text()
        for old, new in change[1].items():
            assert old in text
            text = text.replace(old, new)
        file.unlink()  # a link to the installed file
        file.write_text(text)
        (about := tmp_path / "sglang-9.9.dist-info").mkdir()
        (about / "METADATA").write_text("Name: sglang\nVersion: 9.9\n")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        arguments = speculating(bundles("eagle"), CHAIN) | flags
        return run_engine(PROMPTS, new_tokens=NEW_TOKENS, **arguments)

    return run


def test_it_runs_with_a_warning_where_its_hooks_and_probe_hold(run_in, bundles):
    run = run_in(NEW_ARGUMENT, speculative_rdk_head=bundles("eagle").path)
    assert run["tokens"] == plain_greedy(bundles("eagle")) and run.accept_length > 1.5
    assert "not 9.9. Its hook points and its probe hold" in run.log
    assert "drafts pass through the boosted head" in run.log


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (RENAMED, "not 9.9, and cannot start in it: type object 'Scheduler' has no attribute 'ini"),
        (BYPASSED, "the drafter's last step does not go through RDK's head"),
        pytest.param(RENAMED_IN_THE_WORKER, "no attribute '_get_logits'", marks=pytest.mark.matrix),
        pytest.param(UNCALLED, "by a path that RDK does not know", marks=pytest.mark.matrix),
    ],
    ids=["renamed", "bypassed", "renamed-in-the-worker", "uncalled"],
)
def test_it_stops_the_start_where_they_do_not(run_in, change, cause):
    run = run_in(change, speculative_rdk_head="auto")
    assert run.answers is None
    assert any(cause in line for line in run.log.splitlines() if "RdkError: " in line)


@pytest.mark.parametrize(
    "change",
    [RENAMED, pytest.param(NEW_ARGUMENT, marks=pytest.mark.matrix)],
    ids=["renamed", "new-argument"],
)
def test_without_our_flags_nothing_breaks(run_in, bundles, change):
    run = run_in(change)
    assert run["tokens"] == plain_greedy(bundles("eagle"))
    assert "RDK" not in run.log and "Traceback" not in run.log
