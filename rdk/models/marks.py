"""Telling one drafter from another. Its head cannot: all EAGLE drafters of a target share one.

A drafter's marks are a few numbers from each of a few matrices in its checkpoint. They are the
same in any float dtype and file format, and do not depend on how an engine fuses or shards weights.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rdk.models.checkpoint import plain_name
from rdk.store.manifest import Marks

_MATRICES, _ROWS, _PROBES = 12, 4, 8
_NOT_ITS_OWN = re.compile("embed|lm_head|scale")


def marks_of(draft: str, revision: str | None = None) -> Marks:
    """Of a checkpoint that is on this machine. There are none if it cannot be read."""
    try:
        config = Path(draft, "config.json")
        if not config.parent.is_dir():
            cached = hf_hub_download(draft, config.name, revision=revision, local_files_only=True)
            config = Path(cached)
        found = _matrices(config.parent)
        matrices = {plain_name(name): read for name, read in found if not _NOT_ITS_OWN.search(name)}
        # In a target's own checkpoint, the MTP layers first. Copies then agree on the choice.
        order = sorted(matrices, key=lambda name: ("mtp" not in name, zlib.crc32(name.encode())))
        rows = {name: matrices[name]() for name in order[:_MATRICES]}
    except (OSError, ValueError, RuntimeError, SafetensorError):
        return {}
    return {
        name: _project(values.flatten().float().nan_to_num())
        for name, values in rows.items()
        if values.is_floating_point() and values.element_size() >= 2
    }


def _matrices(folder: Path) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """Each matrix's name, and a call that reads its first rows."""
    files = sorted(folder.glob("*.safetensors"))
    for file in files:
        opened = safe_open(file, "pt")
        for name in opened.keys():  # noqa: SIM118
            if len(shape := (stored := opened.get_slice(name)).get_shape()) == 2:
                yield name, partial(stored.__getitem__, slice(min(_ROWS, shape[0])))
    for file in [] if files else sorted(folder.glob("pytorch_model*.bin")):
        for name, tensor in torch.load(file, "cpu", weights_only=True, mmap=True).items():
            if tensor.ndim == 2:
                yield name, partial(tensor.__getitem__, slice(_ROWS))


def _project(values: Tensor) -> list[float]:
    # From a formula, as marks are stored, and a random generator may change between versions.
    places = torch.arange(_PROBES * len(values), device="cpu").view(_PROBES, -1)
    signs = (places.square() % 65537 * 40503 >> 7 & 1) * 2.0 - 1
    return [float(f"{mark:.5g}") for mark in (signs.float() @ values).tolist()]
