"""Files for engines, each with its fingerprint beside it. None may overwrite its own source."""

from pathlib import Path

import torch

from rdk.errors import RdkError
from rdk.files import real_path
from rdk.maps.checks import checked_ids
from rdk.maps.save import choose_format, files_of, in_order_of, save_map, warn_of_name
from rdk.store.bundle import FILES
from rdk.store.manifest import MANIFEST
from rdk.store.origin import Origin, save_origin


def export_map(
    ids: list[int],
    source: Path,
    out: Path,
    format: str | None,
    vocab_size: int | None,
    origin: Origin | None,
    as_rows: bool = False,
) -> list[int]:
    """The ids in the order written. `as_rows` where they are the rows of a trained head."""
    if not out.is_dir():
        check_not_input(out, source)
    format = choose_format(format, out)
    checked_ids(torch.tensor(ids), vocab_size, source)
    files = files_of(out, format)
    for file in files:
        check_not_input(file, source)
    save_map(ids := in_order_of(format, ids, as_rows), out, format, vocab_size)
    save_origin(origin, files[0])
    warn_of_name(out, format)
    return ids


def check_not_input(out: Path, source: Path) -> None:
    """Nor may it be part of a bundle, or a checkpoint's weights."""
    out, source = real_path(out), real_path(source)
    in_bundle = out.name in FILES and (out.parent / MANIFEST).is_file()
    in_source = out.parent == source and out.suffix in (".safetensors", ".bin", ".npy", ".gguf")
    if out.exists() and (out == source or in_bundle or in_source):
        raise RdkError(
            f"will not overwrite {out}: it is part of {'a bundle' if in_bundle else 'the input'}"
        )
