"""A server's record loses little, stays small and private, and never keeps it from serving."""

import errno
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors import safe_open

import rdk
from rdk.serving import recorder
from rdk.serving.host import HostProcess
from rdk.stats.traffic import calibration_of, entry_of
from rdk.store import record_parts
from rdk.store.record_parts import merge_parts, traffic_files
from rdk.tensor_files import save_tensors
from tests.support.commands import run
from tests.support.damage import zero_half
from tests.support.records import entry, recorded, server, small_head, states, wait_until
from tests.support.tiny import make_lm

pytestmark = pytest.mark.usefixtures("in_process")
SIZE, DIM = small_head().weight.shape
EVERY = recorder._EVERY
# It saves and merges without a pause, so that a signal is likely to land within a write.
BUSY_SERVER = """
import sys
from rdk.serving import recorder
from rdk.serving.host import HostProcess
from rdk.stats.traffic import calibration_of, entry_of
from rdk.store import record_parts
from tests.support import mock_engine, records
recorder._EVERY, recorder.HostProcess, record_parts._CROWD = 0, mock_engine.InProcess, 2
engine = records.server(sys.argv[1])
while True:
    engine.serve(records.states(256))
"""


@pytest.fixture(autouse=True)
def saves_only_when_told(monkeypatch):
    monkeypatch.setattr(recorder, "_EVERY", 3600)


def saved_states(folder):
    return record_parts.read_traffic(folder, SIZE, DIM).calibration.whole.drafter.count


def one_run(folder, count, seed=0):
    engine = server(folder)
    engine.serve(states(count, seed))
    engine.flush()
    engine.runtime._recorder.close()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_it_saves_by_itself_with_no_further_cycle(tmp_path, monkeypatch):
    assert EVERY <= 5  # a kill may lose ten seconds at most
    monkeypatch.setattr(recorder, "_EVERY", 0.05)
    engine = server(tmp_path)
    engine.serve(states(48))
    engine.runtime.idle()
    wait_until(lambda: saved_states(tmp_path) == 48)
    assert recorded(tmp_path) == (48, 48)


@pytest.mark.filterwarnings("error::rdk.RdkWarning")
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGTERM], ids=lambda end: end.name)
def test_a_server_that_is_killed_keeps_what_it_had_saved(tmp_path, end):
    def has_states():
        assert process.poll() is None
        return saved_states(tmp_path) >= 1024

    words = [sys.executable, "-c", BUSY_SERVER, tmp_path]
    with subprocess.Popen(words, cwd=Path(__file__).parents[2]) as process:
        try:
            wait_until(has_states)
            saved = recorded(tmp_path)
        finally:
            process.send_signal(end)
    kept = recorded(tmp_path)
    assert process.returncode == -end and kept[0] >= saved[0] and kept[1] >= saved[1]
    one_run(tmp_path, 32)
    merge_parts(tmp_path, SIZE, DIM)
    assert recorded(tmp_path) == (kept[0] + 32, kept[1] + 32) and len(traffic_files(tmp_path)) == 1


def test_a_merge_that_is_cut_short_doubles_nothing(tmp_path):
    for seed in range(2):
        one_run(tmp_path, 32, seed)
    before = contents(tmp_path)
    merge_parts(tmp_path, SIZE, DIM)
    for name, content in before.items():  # as if it had not got to remove them
        (tmp_path / name).write_bytes(content)
    assert recorded(tmp_path) == (64, 64)
    zero_half(next(tmp_path.glob("part-*")))
    with pytest.warns(rdk.RdkWarning, match="part-.* is damaged"):
        assert recorded(tmp_path) == (64, 64)


def test_a_reader_begins_again_if_a_merge_takes_a_file_as_it_opens(tmp_path, monkeypatch):
    def merging(*_):
        monkeypatch.setattr(record_parts, "safe_open", safe_open)
        merge_parts(tmp_path, SIZE, DIM)
        raise RuntimeError("unable to open file")  # from torch, which opens it a second time

    one_run(tmp_path, 32)
    monkeypatch.setattr(record_parts, "safe_open", merging)
    assert recorded(tmp_path) == (32, 32)


def test_files_and_bytes_stay_bounded_over_many_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_EVERY", 0.002)
    monkeypatch.setattr(record_parts, "_CROWD", 4)
    monkeypatch.setattr("rdk.stats.calibration.LESSONS", 32)
    monkeypatch.setattr("rdk.stats.calibration.HELD_OUT_STATES", 32)
    samples = dict.fromkeys(("held_out", "lessons", "trials"), 32)
    monkeypatch.setattr("rdk.stats.calibration._SAMPLES", samples)
    sizes = []
    for seed in range(60):
        engine = server(tmp_path)
        engine.serve(states(64, seed))
        engine.flush()
        wait_until(lambda: len(traffic_files(tmp_path)) <= 4)
        engine.runtime._recorder.close()
        engine.runtime._recorder._thread.result()
        with FileLock(tmp_path / ".merging", mode=0o600):
            sizes.append(sum(map(len, contents(tmp_path).values())))
    assert max(sizes[40:]) < 1.2 * max(sizes[:20]) and len(contents(tmp_path)) <= 4 + 3
    assert recorded(tmp_path) == (60 * 64, 60 * 64)


def test_a_crowded_folder_is_merged_in_a_process_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "HostProcess", HostProcess)
    monkeypatch.setattr(recorder, "_EVERY", 0.01)
    server(tmp_path).runtime._recorder.close()
    for seed in range(65):
        record_parts.add_entry(entry(states(2, seed), {7: 1}), tmp_path)
    server(tmp_path)
    wait_until(lambda: len(traffic_files(tmp_path)) == 1)
    assert recorded(tmp_path) == (130, 65)


def cut(file):
    file.write_bytes(b"cut")


def of_another_width(file):
    theirs = entry(torch.ones(8, DIM // 2))
    is_part = file.name.startswith("part")
    save_tensors(calibration_of([theirs], SIZE, 0).to_tensors() if is_part else theirs, file)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_lm(tmp_path_factory.mktemp("model"), vocab_size=SIZE)


@pytest.mark.parametrize("damage", [zero_half, cut, of_another_width])
@pytest.mark.parametrize("kind", ["part", "recent"])
def test_a_damaged_file_is_left_out_named_and_kept(model, tmp_path, caplog, kind, damage):
    one_run(folder := tmp_path / "record", 32)
    if kind == "part":
        merge_parts(folder, SIZE, DIM)
    damage(file := next(folder.glob(f"{kind}-*")))
    content = file.read_bytes()
    one_run(folder, 512, seed=1)

    status = server(folder, "auto").status()
    assert status["refits"]["taken"] + status["refits"]["worse"] == 1 and not status["stopped"]
    assert caplog.text.count(f"leaves out a part of its record: {file} is damaged") == 1
    built = run("build", model, "--from-record", folder, "--size", 270, "--out", tmp_path / "out")
    assert f"{file} is damaged" in built.stderr and rdk.open_bundle(tmp_path / "out").about.sketch
    assert merge_parts(folder, SIZE, DIM) == 1 and file.read_bytes() == content
    with pytest.warns(rdk.RdkWarning, match=file.name):
        assert recorded(folder) == (512, 512)


@pytest.mark.parametrize("name", ["record.json", "head.safetensors"])
def test_auto_serves_beside_a_record_that_does_not_open(tmp_path, name):
    one_run(tmp_path, 32)
    cut(tmp_path / name)
    before, engine = contents(tmp_path), server(tmp_path, "auto")
    engine.serve(states(64))
    engine.flush()
    assert name in engine.status()["stopped"]["recorder"] and contents(tmp_path) == before


@pytest.mark.parametrize("count", [0, 1, 2])
def test_auto_starts_from_a_record_of_a_health_probe_alone(tmp_path, count):
    server(tmp_path).runtime._recorder.close()
    record_parts.add_entry(
        entry(states(count), {7: 1}) if count else entry_of([], {7: 1}), tmp_path
    )
    engine = server(tmp_path, "auto")
    engine.serve(states(512))
    engine.rest()
    engine.flush()
    refits = engine.status()["refits"]
    assert refits["taken"] + refits["worse"] and not refits["failed"]
    assert not engine.status()["stopped"] and recorded(tmp_path) == (512 + count, 513)


def test_a_request_that_is_no_traffic_leaves_no_state(tmp_path):
    engine = server(tmp_path)
    engine.runtime.started(3, [], is_traffic=False)
    engine.serve(states(32))
    engine.flush()
    assert recorded(tmp_path)[0] == 30


def make_read_only(monkeypatch):
    """Modes would not stop root."""

    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "access", lambda path, mode, **_: not mode & os.W_OK)
    for name in ("mkdir", "chmod", "fsync"):
        monkeypatch.setattr(os, name, refuse)


@pytest.mark.parametrize("bundle", [None, "auto"])
def test_a_server_that_cannot_begin_its_record_serves(tmp_path, monkeypatch, caplog, bundle):
    with monkeypatch.context() as patch:
        make_read_only(patch)
        engine = server(tmp_path / "record", bundle)
        engine.serve(states(512))
        engine.rest()
        engine.flush()
    assert list(engine.status()["stopped"]) == ["recorder"]
    assert caplog.text.count("Read-only file system") == 1


def test_a_record_that_is_read_only_is_used_and_goes_on_once_it_can(tmp_path, monkeypatch, caplog):
    one_run(tmp_path, 512)
    with monkeypatch.context() as patch:
        make_read_only(patch)
        engine = server(tmp_path, "auto")
        assert any(engine.status()["refits"].values())
        for seed in range(3):
            engine.serve(states(64, seed))
            engine.flush()
        engine.rest()
        assert "read-only" in engine.status()["stopped"]["recorder"]
    assert caplog.text.count("cannot save its record") == 1 and recorded(tmp_path) == (512, 512)
    engine.flush()
    engine.serve(states(64))
    engine.rest()
    engine.flush()
    assert not engine.status()["stopped"] and recorded(tmp_path) == (768, 768)


@pytest.mark.parametrize("bundle", [None, "auto"])
def test_a_head_that_is_no_part_of_a_record_is_kept(tmp_path, bundle):
    save_tensors({"weight": states(4)}, tmp_path / "head.safetensors")
    before = contents(tmp_path)
    with pytest.raises(rdk.RdkError, match=r"head\.safetensors is no part of a record"):
        server(tmp_path, bundle)
    assert contents(tmp_path) == before


def test_nor_is_one_replaced_that_comes_after_the_record_was_moved_away(tmp_path):
    engine = server(folder := tmp_path / "record")
    folder.rename(tmp_path / "moved")
    save_tensors({"weight": states(4)}, folder / "head.safetensors")
    before = contents(folder)
    engine.serve(states(32))
    engine.flush()
    assert contents(folder) == before
    (folder / "head.safetensors").unlink()
    engine.flush()
    assert recorded(folder) == (32, 32)


@pytest.mark.parametrize("exists", [False, True])
def test_all_of_a_record_is_its_owners_alone(tmp_path, exists):
    folder, usual = tmp_path / "record", os.umask(0o022)
    try:
        if exists:
            folder.mkdir()
        one_run(folder, 32)
        merge_parts(folder, SIZE, DIM)
        one_run(folder, 32)
    finally:
        os.umask(usual)
    modes = {
        path.name.split("-")[0]: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()
    }
    assert {"record.json", "head.safetensors", "part", "recent"} <= set(modes)
    assert set(modes.values()) == {0o600} and stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_merge_removes_what_a_killed_save_left_and_not_a_save_under_way(tmp_path):
    old, new = (tmp_path / f".recent-{name}.safetensors.00.partial" for name in ("a", "b"))
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    record_parts.merge_parts(tmp_path, 64, 8)
    assert list(tmp_path.glob("*.partial")) == [new]
