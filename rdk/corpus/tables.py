"""CSV as spreadsheets save it, and Parquet, one row at a time."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from rdk.corpus.documents import field_name
from rdk.corpus.faults import Faults
from rdk.corpus.text import MAX_RECORD, PIECE, lines, mend, too_long
from rdk.errors import RdkError, first_line

_SEPARATORS = ",;\t|"
_LOOK_AHEAD = 30  # lines in which to find the header


def csv_records(
    start: str, file: TextIO, name: str, faults: Faults, known: Collection[str]
) -> Iterator[tuple[int, object]]:
    """Rows by their header, which is the first row that has one of the `known` names, if any."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    rest = lines(start, file, name)
    first = list(islice(rest, _LOOK_AHEAD))
    separator, header, skipped = max(
        (_layout(first, s, known) for s in _SEPARATORS), key=lambda x: x[0]
    )[1:]
    spaced = len(header) > 1 and header[-1].startswith(" ")  # typed by hand, as `id, text`
    body = chain(first[skipped:], rest)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        line = skipped + reader.line_num + 1
        try:
            cells = [mend(cell, name, line) for cell in next(reader)]
            if any(cell.strip() for cell in cells[len(header) :]):
                raise RdkError(
                    f"{name}, line {line}: {len(cells)} cells under {len(header)} columns"
                )
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(name, line) from error
            faults.report(RdkError(f"{name}, line {line}: not valid CSV: {error}"))
        except RdkError as error:
            faults.report(error)
        else:
            if any(cell.strip() for cell in cells) and cells != header:
                cells += [""] * (len(header) - len(cells))
                yield (
                    line,
                    {key: cell for key, cell in zip(header, cells, strict=False) if key.strip()},
                )


def _layout(
    first: list[str], separator: str, known: Collection[str]
) -> tuple[tuple[bool, int], str, list[str], int]:
    """How well the separator fits, the separator, the header, and the lines up to its end."""
    reader = csv.reader((line[:PIECE] for line in first), delimiter=separator)
    rows = [(cells, reader.line_num) for cells in reader if "".join(cells).strip()]
    rows = [row for row in rows if not row[0][0].lower().startswith("sep=")]
    if not rows:
        return (False, 0), separator, [], 0
    width, times = Counter(len(cells) for cells, _ in rows).most_common(1)[0]
    named = [row for row in rows if any(field_name(cell) in known for cell in row[0])]
    if named:
        fitting = [row for row in named if len(row[0]) == width] or named
        # A title may be a known name too, but it fills the first cell alone.
        cells, end = next((row for row in fitting if "".join(row[0][1:]).strip()), fitting[0])
        return (True, len(cells)), separator, cells, end
    # A title fills one cell, where a header fills them all.
    cells, end = max(
        (row for row in rows[:6] if len(row[0]) == width), key=_filled, default=rows[0]
    )
    if width == 1 and len(cells[0].split()) > 2:  # a sentence: this list has no header
        cells, end = ["text"], 0
    return (False, times if width > 1 and 2 * times > len(rows) else 0), separator, cells, end


def _filled(row: tuple[list[str], int]) -> int:
    return min(sum(bool(cell.strip()) for cell in row[0]), 2)


def parquet_records(path: Path) -> Iterator[tuple[int, object]]:
    import pyarrow  # slow to import, and other files do not need it
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(64))
            yield from enumerate(rows, 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise RdkError(f"{path} is not a whole Parquet file: {first_line(error)}") from error
