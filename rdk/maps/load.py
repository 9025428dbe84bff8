"""Reading a token map from any tool. docs/maps.md lists the formats."""

import re
import warnings
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rdk.errors import RdkError, RdkWarning, first_line
from rdk.files import require_file
from rdk.maps.checks import checked_ids, integers
from rdk.maps.id_lists import SCORES, read_raw, read_text
from rdk.tensor_files import as_vector, load_pt
from rdk.vocabulary import Vocabulary

_PAIR, _HEAD = ("d2t", "t2d"), "lm_head.weight"
_OFFSETS_WOULD_REPEAT = 64  # a real map of this size has two neighbouring ids somewhere


@dataclass(frozen=True)
class TokenMap:
    ids: Tensor  # int64 [K], absolute
    vocab_size: int | None = None  # if the file tells
    head_rows: int | None = None  # of the trained head that the map belongs to, in a checkpoint
    as_rows: bool = False  # whether its order is that of a head's rows, as a d2t's is


class HeadWithoutMap(RdkError):
    """No fault, where the head has a row for every token."""

    def __init__(self, path: Path, rows: int) -> None:
        super().__init__(
            f"{path} has a head of {rows:,} rows and no d2t to say which tokens they are"
        )
        self.rows = rows


class _Gguf(dict[str, Tensor]):
    """llama.cpp keeps absolute ids in its d2t."""


def read_map(
    path: Path, vocab_size: int | None = None, values: str | None = None, *, mend: bool = False
) -> TokenMap:
    """`values` is "ids" or "offsets", for a vector that could be either.

    With `mend`, a list that has a few ids twice keeps the first of each.
    """
    if values not in (None, "ids", "offsets"):
        raise RdkError(f"a map's values are 'ids' or 'offsets', not {values!r}")
    content = _read_folder(path) if path.is_dir() else read_file(path, values)
    found = (_named if isinstance(content, Mapping) else _bare)(content, path, values)
    if found.vocab_size and vocab_size and found.vocab_size != vocab_size:
        raise RdkError(
            f"the t2d, or mask of kept tokens, of {path} has the length {found.vocab_size:,}, "
            f"but the vocabulary has {vocab_size:,}"
        )
    size = vocab_size or found.vocab_size
    ids = _without_repeats(found.ids, path) if mend and not found.as_rows else found.ids
    ids = checked_ids(ids, size, path)
    if found.head_rows not in (None, len(ids)):
        raise RdkError(
            f"{path} maps {len(ids):,} tokens, but its head has {found.head_rows:,} rows"
        )
    return TokenMap(ids, size, found.head_rows, found.as_rows)


def trained_ids(tensors: Mapping[str, Any], path: Path) -> Tensor:
    """From a checkpoint's d2t, which an engine always takes for offsets."""
    pair = {name: tensors[name] for name in _PAIR if name in tensors}
    d2t = as_vector(pair["d2t"], path)
    if "t2d" not in pair and len(d2t) >= _OFFSETS_WOULD_REPEAT and (d2t.diff() > 0).all():
        raise _absolute(path)
    return _named(pair, path, "offsets").ids


def has_every_token(rows: int, vocabulary: Vocabulary) -> bool:
    """Whether a head of so many rows is a whole one, perhaps with padding."""
    return vocabulary.tokens <= rows <= 1.05 * vocabulary.size + 1024


def _without_repeats(ids: Tensor, path: Path) -> Tensor:
    """Some tools append the stop tokens, whether or not the map has them. Offsets repeat too."""
    once = torch.tensor(list(dict.fromkeys(ids.tolist())))
    if not 0 < len(ids) - len(once) <= min(len(once) // 4, 8) or (ids.diff() >= 0).all():
        return ids
    distinct, times = ids.unique(return_counts=True)
    warnings.warn(
        f"{path} repeats id {str(distinct[times > 1].tolist())[1:-1]}: keeping the first, which "
        "moves any later rows of a head that was trained on it",
        RdkWarning,
        stacklevel=3,
    )
    return once


def _bare(content: object, path: Path, values: str | None) -> TokenMap:
    vector = as_vector(content, path)
    if vector.dtype == torch.bool:
        return TokenMap(vector.nonzero()[:, 0], len(vector))
    vector = integers(vector, path)
    steps = vector.diff()
    if values is None and vector.min() < 0:
        cause = f"{path} has the negative id {vector.min()}"
        raise RdkError(f"{cause}: if it holds d2t offsets, give --values offsets")
    if values is None and isinstance(content, Tensor) and "d2t" in path.stem:
        raise _ambiguous(path)
    if values is None and isinstance(content, Tensor) and (steps >= 0).all():
        # A Python list, JSON and text hold ids in every tool. A rising tensor may be a d2t.
        if (steps == 0).any():
            repeated = vector[1:][steps == 0][0]
            raise RdkError(
                f"{path} repeats id {repeated}: if it holds d2t offsets, give --values offsets"
            )
        if content.dtype == torch.int32 and len(vector) < _OFFSETS_WOULD_REPEAT:
            raise _ambiguous(path)
    return (
        TokenMap(_from_offsets(vector), as_rows=True) if values == "offsets" else TokenMap(vector)
    )


def _named(tensors: Any, path: Path, values: str | None) -> TokenMap:
    by_name = {str(key).rpartition(".")[2]: value for key, value in tensors.items()}
    head = tensors.get(_HEAD)
    rows = len(head) if isinstance(head, Tensor) else None
    if not any(name in by_name for name in _PAIR):
        if rows:
            raise HeadWithoutMap(path, rows)
        return _under_other_names(tensors, path, values)

    mask = as_vector(by_name["t2d"], path) if "t2d" in by_name else None
    if mask is not None and not ((mask == 0) | (mask == 1)).all():
        raise RdkError(f"the t2d of {path} is not a mask of true and false")
    if "d2t" not in by_name:
        assert mask is not None
        return TokenMap(mask.nonzero()[:, 0], len(mask), rows, True)
    d2t = integers(as_vector(by_name["d2t"], path), path)
    values = values or ("ids" if isinstance(tensors, _Gguf) else None)
    ids = d2t if values == "ids" else _from_offsets(d2t)
    if mask is None:
        telling = len(d2t) >= (2 if path.stem == "d2t" else _OFFSETS_WOULD_REPEAT)
        if values is None and telling and (d2t.diff() > 0).all():
            raise _ambiguous(path)
        return TokenMap(ids, None, rows, True)
    if not torch.equal(ids.sort().values, kept := mask.nonzero()[:, 0]):
        if torch.equal(d2t.sort().values, kept):
            raise _absolute(path)
        raise RdkError(f"the d2t and the t2d of {path} name different tokens")
    return TokenMap(ids, len(mask), rows, True)


def _under_other_names(content: Mapping[Any, Any], path: Path, values: str | None) -> TokenMap:
    """One list of ids among other things, perhaps with the mask of the same tokens."""
    lists = {
        str(key): value
        for key, value in content.items()
        if (isinstance(value, list) or (isinstance(value, Tensor) and value.ndim == 1))
        and str(key).lower() not in SCORES
    }
    masks = [v for v in lists.values() if isinstance(v, Tensor) and v.dtype == torch.bool]
    others = {key: value for key, value in lists.items() if not any(value is m for m in masks)}
    if len(others) > 1:
        others = {k: v for k, v in others.items() if re.search("(^|_)ids$|token_map", k)} or others
    if len(others) > 1:
        raise RdkError(f"{path} has several lists, and any could be the map: {', '.join(others)}")
    if not others and len(masks) != 1:
        raise RdkError(f"{path} has no d2t, t2d or list of ids; `rdk map` cuts a map from counts")
    if not others:
        return _bare(masks[0], path, values)
    ((name, vector),) = others.items()
    if values is None and re.search("d2t|offset|draft_id_to_target", name):
        raise _ambiguous(path)
    if len(masks) != 1:
        return _bare(vector, path, values)
    ids = _bare(vector, path, values or "ids").ids
    if not torch.equal(ids.sort().values, masks[0].nonzero()[:, 0]):
        raise RdkError(f"the {name} and the mask of {path} name different tokens")
    return TokenMap(ids, len(masks[0]), as_rows=True)


def _from_offsets(offsets: Tensor) -> Tensor:
    return offsets + torch.arange(len(offsets))


def _absolute(path: Path) -> RdkError:
    return RdkError(
        f"the d2t of {path} holds absolute ids where offsets belong; "
        "`rdk convert --values ids` writes the d2t to put in its place"
    )


def _ambiguous(path: Path) -> RdkError:
    return RdkError(
        f"{path} could hold ids or offsets: say which with --values ids or --values offsets"
    )


def _read_folder(folder: Path) -> object:
    for pattern in ("d2t.npy", "t2d.npy", "*.safetensors", "pytorch_model*.bin", "*.gguf"):
        if parts := [read_file(file) for file in sorted(folder.glob(pattern))]:
            shards = [part for part in parts if isinstance(part, dict)]
            return ChainMap(*shards) if len(parts) > 1 else parts[0]
    raise RdkError(f"{folder} holds neither d2t.npy nor a checkpoint: name the map's file")


def read_file(path: Path, values: str | None = None) -> object:
    """By its first bytes, whatever its name."""
    require_file(path)
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise RdkError(f"{path} is empty")
    if is_torch_file(path):
        content = load_pt(path)
        return {"d2t": content} if path.stem == "d2t" and isinstance(content, Tensor) else content
    try:
        if start.startswith(b"\x93NUMPY"):
            return _read_npy(path)
        if start.startswith(b"GGUF"):
            return _read_gguf(path)
        if start[5:10] in (b'\0\0\0{"', b"\0\0\0{}"):
            return _read_safetensors(path)
        if b"\0" in start and path.suffix.lower() in (".bin", ".raw", ".dat", ".i32", ".i64"):
            return read_raw(path)
        return read_text(path, values)
    except RdkError:
        raise
    except (ValueError, TypeError, IndexError, EOFError, RecursionError, SafetensorError) as error:
        raise RdkError(f"{path} is truncated or damaged: {first_line(error)}") from error


def is_torch_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(b"PK\3\4|\x80[\2-\5][^\0]", file.read(4)))  # a zip file, or a pickle


def _read_npy(path: Path) -> object:
    def load(file: Path) -> Tensor:
        array = np.load(file, allow_pickle=False)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))

    name = next((name for name in _PAIR if name in path.stem), None)
    if name is None:
        return load(path)
    pair = {other: path.with_name(path.name.replace(name, other)) for other in _PAIR}
    return {other: load(file) for other, file in pair.items() if file.is_file()}


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    """Only what concerns the map: a checkpoint's weights stay on disk."""
    with safe_open(path, "pt") as file:
        names = list(file.keys())
        tensors = {
            name: file.get_tensor(name)
            for name in names
            if name.endswith(_PAIR) or len(file.get_slice(name).get_shape()) == 1
        }
        for head in {_HEAD, f"{_HEAD}_packed"}.intersection(names):
            tensors[_HEAD] = torch.empty(file.get_slice(head).get_shape()[0], 0)
    return tensors


def _read_gguf(path: Path) -> _Gguf:
    from gguf import GGUFReader  # slow to import

    tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in GGUFReader(path).tensors}
    if "d2t" not in tensors:
        raise RdkError(f"{path} has no d2t tensor")
    return _Gguf(d2t=torch.tensor(tensors["d2t"].data.tolist()))
