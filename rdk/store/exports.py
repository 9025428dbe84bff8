"""Files for engines, each with a sidecar. None may overwrite its own source, even by force."""

from collections.abc import Mapping
from pathlib import Path

import torch

from rdk.errors import RdkError
from rdk.files import real_path, save_bytes
from rdk.maps.checks import checked_ids
from rdk.maps.save import choose_format, in_order_of, map_files, warn_of_name
from rdk.store.bundle import FILES
from rdk.store.manifest import MANIFEST
from rdk.store.origin import Origin, read_sidecar, sidecar_bytes, sidecar_of
from rdk.store.overwrite import check_overwrite


def export_map(
    ids: list[int],
    source: Path,
    out: Path,
    format: str | None,
    vocab_size: int | None,
    origin: Origin | None,
    *,
    as_rows: bool = False,
    force: bool = False,
) -> list[int]:
    """The ids in the order written. `as_rows` where they are the rows of a trained head."""
    if not out.is_dir():
        _check_not_input(out, source)
    format = choose_format(format, out)
    checked_ids(torch.tensor(ids), vocab_size, source)
    ids = in_order_of(format, ids, as_rows)
    export(map_files(ids, out, format, vocab_size), source, origin, force)
    warn_of_name(out, format)
    return ids


def export(files: Mapping[Path, bytes], source: Path, origin: Origin | None, force: bool) -> None:
    """If any of them may not be written, none is."""
    for file, content in files.items():
        _check_not_input(file, source)
        noted = read_sidecar(file)
        check_overwrite(file, force or _holds(file, content), noted.get("sha256"))
        is_unsealed = noted.keys() == {"format", "model", "tokenizer", "vocab_size", "sha256"}
        check_overwrite(sidecar_of(file), force or is_unsealed)  # as 0.1 wrote them
    private = origin is not None and origin.traffic
    for file, content in files.items():
        save_bytes(content, file, private=private)
        save_bytes(sidecar_bytes(origin, content), sidecar_of(file), private=private)


def _holds(file: Path, content: bytes) -> bool:
    """Then nothing is lost. So a run that was killed before its sidecar can be repeated."""
    return file.is_file() and file.stat().st_size == len(content) and file.read_bytes() == content


def _check_not_input(out: Path, source: Path) -> None:
    """Nor may it be part of a bundle."""
    out, source = real_path(out), real_path(source)
    in_bundle = out.name in FILES and (out.parent / MANIFEST).is_file()
    if out.exists() and (out == source or in_bundle):
        raise RdkError(
            f"will not overwrite {out}: it is part of {'a bundle' if in_bundle else 'the input'}"
        )
