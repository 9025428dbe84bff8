"""A record's traffic: small files that servers add every few seconds, and then merge into parts.

No file is ever changed. A part names the files that it holds, which are removed only once it is
whole, so neither a kill nor a reader in between loses or doubles anything.
"""

import secrets
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from rdk.batching import chunks
from rdk.errors import RdkError, first_line
from rdk.stats.calibration import Calibration
from rdk.stats.traffic import Entry, calibration_of
from rdk.tensor_files import load_tensors, save_tensors

_PART, _RECENT, _HOLDS = "part-{}.safetensors", "recent-{}.safetensors", "holds"
_STATES = "hidden", "drafter.mean"  # how the names of tensors end that are as wide as a state
_CROWD = 64  # new files
_ABANDONED = 3600  # seconds, after which a half-written file is that of a server that was killed
_AT_ONCE = 4096  # states for each update of their covariance


class Traffic(NamedTuple):
    calibration: Calibration
    files: list[Path]  # all whose content is in it
    left_out: list[str]  # a sentence for each damaged file


def traffic_files(folder: Path) -> list[Path]:
    return sorted(file for kind in (_PART, _RECENT) for file in folder.glob(kind.format("*")))


def add_entry(entry: Entry, folder: Path) -> None:
    save_tensors(entry, folder / _RECENT.format(secrets.token_hex(8)), private=True)


def is_crowded(folder: Path, damaged: int = 0) -> bool:
    """Whether a merge is due, given how many files the last one left out."""
    return len(traffic_files(folder)) > _CROWD + damaged


def read_traffic(folder: Path, vocab_size: int, dim: int) -> Traffic:
    """All that is whole. If a server merges the files meanwhile, it begins again."""
    while True:
        files = traffic_files(folder)
        traffic = _read(files, vocab_size, dim)
        if all(file.exists() or file.is_symlink() for file in files):
            return traffic


def merge_parts(folder: Path, vocab_size: int, dim: int) -> int:
    """Unless another server is doing so. Returns how many files are damaged, and so stay."""
    with suppress(Timeout), FileLock(folder / ".merging", timeout=0, mode=0o600):
        for scratch in folder.glob(f".{_PART.format('*')}.*.partial"):  # of a merge that was killed
            scratch.unlink()
        for scratch in folder.glob(f".{_RECENT.format('*')}.*.partial"):
            with suppress(FileNotFoundError):  # a new one is another server's save
                if time.time() - scratch.stat().st_mtime > _ABANDONED:
                    scratch.unlink()
        calibration, files, left_out = read_traffic(folder, vocab_size, dim)
        names = torch.tensor([*"\n".join(file.name for file in files).encode()], dtype=torch.uint8)
        part = folder / _PART.format(secrets.token_hex(8))
        save_tensors(calibration.to_tensors() | {_HOLDS: names}, part, private=True)
        for file in files:
            file.unlink(missing_ok=True)
        return len(left_out)
    return 0


def _read(files: list[Path], vocab_size: int, dim: int) -> Traffic:
    merged = {name for file in files for name in _merged_into(file, files)}
    whole, left_out = [file for file in files if file.name in merged], list[str]()
    total = Calibration.empty(vocab_size)

    def entries() -> Iterator[Entry]:
        """Parts are added on the way."""
        nonlocal total
        for file in (file for file in files if file.name not in merged):
            try:
                tensors = load_tensors(file)
                if any(x.shape[-1] != dim for k, x in tensors.items() if k.endswith(_STATES)):
                    raise RdkError(f"{file} is damaged, or belongs to another record")
                if "tokens" in tensors:
                    yield tensors
                else:
                    total += Calibration.from_tensors(tensors)
                whole.append(file)
            except (KeyError, RuntimeError):
                left_out.append(f"{file} is damaged, or belongs to another record")
            except (RdkError, OSError) as error:
                left_out.append(first_line(error))

    seed = zlib.crc32("".join(file.name for file in files).encode())
    for turn, some in enumerate(chunks(entries(), lambda x: len(x.get("ids", ())), _AT_ONCE)):
        added = calibration_of(some, vocab_size, seed + turn)
        total += added
    return Traffic(total, whole, left_out)


def _merged_into(part: Path, files: list[Path]) -> set[str]:
    """Those of the files that this one holds, if it is whole."""
    unreadable = OSError, ValueError, SafetensorError, RuntimeError  # torch's, if it has just gone
    with suppress(*unreadable), safe_open(part, "pt") as opened:
        held = bytes(opened.get_tensor(_HOLDS).tolist()).decode().split("\n")
        if names := {file.name for file in files}.intersection(held):
            load_tensors(part)
        return names
    return set()
