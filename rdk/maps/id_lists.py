"""Token ids in text, in a table, or as raw integers."""

import csv
import json
import re
import warnings
from pathlib import Path

import numpy as np

from rdk.corpus.fields import field_name
from rdk.corpus.tables import find_header
from rdk.corpus.text import TextFile, lines_of
from rdk.errors import RdkError, RdkWarning

_IDS = ("token_id", "token_ids", "target_id", "tokenid", "id", "ids", "token", "tokens")
SCORES = ("count", "counts", "freq", "frequency", "score", "scores")
_INTEGER = re.compile(r"-?[0-9]{1,18}")


def read_raw(path: Path) -> list[int]:
    """Little-endian integers of 32 or 64 bits, with no header."""
    if not 0 < (size := path.stat().st_size) <= 1 << 26 or size % 4:
        raise RdkError(f"{path} is neither a checkpoint nor a whole list of 32- or 64-bit ids")
    words = np.fromfile(path, "<i4")
    if np.abs(words).max() >= 1 << 24:
        raise RdkError(f"{path} is a binary file, but not one of little-endian 32- or 64-bit ids")
    is_wide = size % 8 == 0 and size > 8 and (words[1::2] == words[::2] >> 31).all()
    return list((words[::2] if is_wide else words).tolist())


def read_text(path: Path, values: str | None = None) -> object:
    """What JSON holds, the ids of a list, or the columns of a table by their names."""
    with path.open("rb") as raw:
        # With no place to cut it, the file is one piece, or is over the limit for one.
        ((_, text),) = TextFile(raw, str(path)).pieces()
    text = text.rstrip().rstrip("\x1a")
    if text.lstrip().startswith(("[", "{")):
        return json.loads(text)
    lines = [line.partition("#")[0] for line in text.split("\n")]
    header = find_header("\n".join(lines[:30]), (*_IDS, *SCORES))
    if header.named and sum(bool(cell.strip()) for cell in header.cells) > 1:
        return _columns(lines_of(text), header.cells, header.end, header.separator, path)
    first = next((line for line in lines if line.strip()), "").split()
    if len(first) > 1 and field_name(first[0]) in _IDS and field_name(first[-1]) in SCORES:
        return _columns(
            [" ".join(line.split()) for line in lines if line.strip()], first, 1, " ", path
        )
    return _listed(lines, path, values)


def _columns(
    lines: list[str], header: list[str], end: int, separator: str, path: Path
) -> dict[str, list[float]]:
    names = [field_name(cell) for cell in header]
    if not (key := next((name for name in _IDS if name in names), None)):
        raise RdkError(f"{path} is a table with no column of ids: name one token_id")
    score = next((name for name in SCORES if name in names), None)
    columns: dict[str, list[float]] = {"ids": []} | ({"counts": []} if score else {})
    reader = csv.reader(lines[end:], delimiter=separator)
    for cells in reader:
        if not "".join(cells).strip() or cells == header or cells[0].startswith("# "):
            continue
        row = dict(zip(names, (cell.strip() for cell in cells), strict=False))
        if len(cells) < len(names) or not _INTEGER.fullmatch(row[key]):
            line = end + reader.line_num
            raise RdkError(f"{path}, line {line}: {row.get(key, '')[:40]!r} is not a token id")
        columns["ids"].append(int(row[key]))
        if score:  # NaN matters only to `rdk map`, which refuses it
            is_number = re.fullmatch(r"-?\d*\.?\d+([eE][-+]?\d+)?", row[score])
            columns["counts"].append(float(row[score] if is_number else "nan"))
    return columns


def _listed(lines: list[str], path: Path, values: str | None) -> list[int]:
    rows: list[list[int]] = []
    for number, line in enumerate(lines, 1):
        words = re.findall(r'[^\s,;"]+', line)
        if all(map(_INTEGER.fullmatch, words)):
            rows += [list(map(int, words))] * bool(words)
        elif field_name(" ".join(words)) in SCORES:
            raise RdkError(f"{path} holds a column of {' '.join(words)}, and not of token ids")
        elif not rows and not re.search(r"\d", line):
            message = f"{path}: taking line {number} for a heading"
            warnings.warn(message, RdkWarning, stacklevel=2)
        else:
            raise RdkError(
                f"{path}, line {number}: {line.strip()[:40]!r} is not a list of token ids"
            )
    if len(rows) > 1 and {len(row) for row in rows} in ({2}, {3}) and values is None:
        raise RdkError(
            f"{path} looks like a table, such as of ids and counts: give it a header that names "
            "the column token_id, or say with --values ids that every number is an id"
        )
    return [token for row in rows for token in row]
