"""What tells of users' requests is its owner's alone, from the first byte."""

import os
import stat

import pytest
import torch

from rdk.files import make_private_folder, save_bytes
from rdk.tensor_files import save_pt, save_tensors


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture
def modes_written(monkeypatch):
    """With no umask: the mode that each file has as its bytes go to the disk."""
    modes, sync, usual = [], os.fsync, os.umask(0)
    monkeypatch.setattr(os, "fsync", lambda file: (modes.append(mode(file)), sync(file)))
    yield modes
    os.umask(usual)


@pytest.mark.parametrize(
    ("save", "content"), [(save_bytes, b"x"), (save_pt, [1]), (save_tensors, {"x": torch.ones(1)})]
)
def test_a_private_file_is_never_open_to_others(modes_written, tmp_path, save, content):
    save(content, new := tmp_path / "folder" / "new", private=True)
    (old := tmp_path / "old").touch(0o666)
    save(content, old, private=True)
    save(content, old)  # it keeps its mode
    assert [*modes_written, mode(new), mode(old), mode(new.parent)] == [0o600] * 5 + [0o700]
    save(content, usual := tmp_path / "usual")
    save(content, usual)
    assert mode(usual) == 0o666


def test_a_folder_in_use_keeps_its_mode(modes_written, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "used" / "theirs").mkdir(parents=True)
    for name, expected in {"a/new": 0o700, "empty": 0o700, "used": 0o777}.items():
        make_private_folder(tmp_path / name)
        assert mode(tmp_path / name) == expected
