"""Interruptions, full disks, rival runs and several ranks."""

import errno
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch

import rdk
from rdk.calibrate import counted_text, given_text, own_text, resumable
from rdk.store.bundle import verify
from rdk.store.contents import statistics_of
from tests.support.commands import run
from tests.support.counting import by_loop, counts_in
from tests.support.damage import zero_half

SMALL_UNITS = """
from rdk.calibrate import counted_text, resumable
counted_text.UNIT_CHARACTERS, resumable.CHECKPOINT_SECONDS = 4000, 0
"""


@pytest.fixture(params=["count", "read", "write"])
def job(request, bundles, tiny, tmp_path, monkeypatch):
    """A run of several units, and a list that gets an item for each unit that it works on."""
    monkeypatch.setattr(counted_text, "UNIT_CHARACTERS", 4000)
    monkeypatch.setattr("rdk.calibrate.own_text.cache_tokens", lambda target: 400)
    owner, name = (
        (counted_text.TokenCounter, "count")
        if request.param == "count"
        else (given_text if request.param == "read" else own_text, "gather")
    )
    work, done = getattr(owner, name), []

    def start(out="out", stop_at=None, error=KeyboardInterrupt):
        def watched(*args):
            if len(done) == stop_at:
                raise error
            done.append(1)
            return work(*args)

        done.clear()
        monkeypatch.setattr(owner, name, watched)
        if request.param == "count":
            return rdk.count(tiny.target, tmp_path / out, data=tiny.data)
        text = dict(data=tiny.data) if request.param == "read" else dict(tokens=1500)
        return rdk.build(
            tiny.target,
            tmp_path / out,
            draft=bundles("eagle").about.models.draft,
            device="cpu",
            **text,
        )

    bundles("eagle")
    return start, done


def test_ctrl_c_then_the_same_command_resumes_to_the_same_bytes(job, bundles, tmp_path):
    start, done = job
    expected, units = start("uninterrupted").manifest["files"], len(done)
    earlier = rdk.open_bundle(shutil.copytree(bundles("small").path, tmp_path / "out"))
    (tmp_path / "out" / "notes.txt").write_text("mine")
    with pytest.raises(KeyboardInterrupt):
        start(stop_at=3)
    verify(earlier)
    with pytest.warns(rdk.RdkWarning, match="resuming"):
        assert start().manifest["files"] == expected
    assert len(done) == units - 3
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "uninterrupted"]


@pytest.mark.parametrize("job", ["count"], indirect=True)
@pytest.mark.parametrize("late", [False, True], ids=["checkpointing", "writing"])
def test_a_full_disk(job, bundles, tmp_path, monkeypatch, late):
    start, done = job
    expected, units = start("uninterrupted").manifest["files"], len(done)
    earlier = rdk.open_bundle(shutil.copytree(bundles("small").path, tmp_path / "out"))
    monkeypatch.setattr(resumable, "CHECKPOINT_SECONDS", 0)
    room = iter(range(units + 1 if late else 2))

    def fsync(handle):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full, pytest.raises(OSError, match="No space left"):
        full.setattr(os, "fsync", fsync)
        start()
    verify(earlier)
    with pytest.warns(rdk.RdkWarning, match="resuming"):
        assert start().manifest["files"] == expected
    assert len(done) == (0 if late else units - 2)


def test_kill_9_and_a_rival_run(tiny, tmp_path, monkeypatch):
    script = SMALL_UNITS + (
        "import rdk, sys\n"
        "def pause(stage, done, total):\n"
        "    if done > 5000: print(flush=True), input()\n"
        "rdk.count(sys.argv[1], sys.argv[2], data=sys.argv[3], progress=pause)"
    )
    data = shutil.copy(tiny.data, tmp_path / "data.jsonl")
    words = ["count", tiny.target, "--data", data, "--out", tmp_path / "out"]
    with subprocess.Popen(
        [sys.executable, "-c", script, tiny.target, tmp_path / "out", data],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as child:
        assert child.stdout.readline()
        assert "another run is writing" in run(*words, code=1).stderr
        child.kill()
    monkeypatch.setattr(counted_text, "UNIT_CHARACTERS", 4000)
    shutil.copytree(tmp_path / ".out.rdk-work", tmp_path / "kept")
    shutil.copytree(tmp_path / "kept", tmp_path / ".other.rdk-work")
    zero_half(next((tmp_path / ".other.rdk-work").glob("checkpoint-*")))
    assert "does not match its digest" in run(*words[:-1], tmp_path / "other").stderr
    assert counts_in(rdk.open_bundle(tmp_path / "other")) == by_loop(tiny.tokenizer, tiny.texts)
    assert "resuming" in run(*words).stderr
    assert counts_in(rdk.open_bundle(tmp_path / "out")) == by_loop(tiny.tokenizer, tiny.texts)

    (tmp_path / "kept").rename(tmp_path / "out" / ".rdk-work")
    data.write_text(data.read_text().replace(" the ", " teh "))  # the same name and size
    assert "starting afresh" in run(*words).stderr
    changed = [text.replace(" the ", " teh ") for text in tiny.texts]
    assert counts_in(rdk.open_bundle(tmp_path / "out")) == by_loop(tiny.tokenizer, changed)


def test_a_folder_that_is_no_bundle_is_left_alone(tiny, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    assert (
        "will not overwrite"
        in run("count", tiny.target, "--data", tiny.data, "--out", tmp_path, code=1).stderr
    )
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


def test_two_ranks_under_torchrun_give_the_single_process_result(bundles, tiny, tmp_path):
    single = bundles("eagle")
    (tmp_path / "ranks.py").write_text(
        SMALL_UNITS + "import os, sys\nfrom rdk_cli.app import app\n"
        "count = counted_text.TokenCounter.count\n"
        "name = 'rank' + os.environ['RANK']\n"
        "counted_text.TokenCounter.count = lambda *a: print(name) or count(*a)\n"
        "model, draft, data = sys.argv[1:]\n"
        "app(['count', model, '--data', data, '--out', 'counted'], standalone_mode=False)\n"
        "app(['build', model, '--draft', draft, '--data', data, '--device=cpu', '--out=built'])"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [*torchrun, "ranks.py", tiny.target, single.about.models.draft, tiny.data]
    result = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert (
        result.stdout.count("rank1")
        > 3
        >= abs(result.stdout.count("rank0") - result.stdout.count("rank1"))
    )
    assert result.stdout.count("Serve with the boosted head") == 1

    assert counts_in(rdk.open_bundle(tmp_path / "counted")) == by_loop(tiny.tokenizer, tiny.texts)
    built = rdk.open_bundle(tmp_path / "built")
    torch.testing.assert_close(
        *(statistics_of(b).to_tensors() for b in (built, single)), rtol=1e-4, atol=1e-4
    )
    assert built.manifest["sketch"] == single.manifest["sketch"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["built", "counted", "ranks.py"]
