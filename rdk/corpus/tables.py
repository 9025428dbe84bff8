"""CSV as spreadsheets save it, and Parquet, one row at a time."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from rdk.corpus.faults import MAX_RECORD, Faults, too_long
from rdk.corpus.fields import field_name
from rdk.corpus.text import TextFile, lines_of
from rdk.errors import RdkError, first_line


class Header(NamedTuple):
    """The greater fits the better."""

    named: bool  # whether one of its cells is a known name
    support: int
    cells: list[str]
    end: int  # the lines up to its end
    separator: str
    titled: bool = False  # whether rows come before it
    leads: bool = False  # whether a file that has no name to tell can be taken for a table


def find_header(start: str, known: Collection[str]) -> Header:
    """The first row that has one of the `known` names, if any."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    first = lines_of(start)[:30]
    return max((_header(first, s, known) for s in ",;\t|"), key=lambda header: header[:2])


def _header(lines: list[str], separator: str, known: Collection[str]) -> Header:
    reader = csv.reader(lines, delimiter=separator)
    rows = [(cells, reader.line_num) for cells in reader if "".join(cells).strip()]
    rows = [row for row in rows if not row[0][0].lower().startswith("sep=")] or [([""], 0)]
    width, times = Counter(len(cells) for cells, _ in rows).most_common(1)[0]
    # A title is one row, or fills one cell a row. Below two full rows, a known name is a cell.
    full = [i for i, (cells, _) in enumerate(rows) if len(cells) == width and _filled(cells)]
    above = rows[: full[1] + 1] if len(full) > 1 else rows[:3] if width == 1 else rows
    named = [row for row in above if _names(row[0], known, row is rows[0])]
    cells, end = max(named or rows[:6], key=lambda row: (len(row[0]) == width, _filled(row[0])))
    first = cells is rows[0][0]
    if named:
        leads = first and len(cells) > 1 and max(map(len, cells)) < 24
        return Header(True, len(cells), cells, end, separator, not first, leads)
    if width == 1 and len(cells[0].split()) > 2:  # a sentence: this list has no header
        cells, end = ["text"], 0
    support = times * (width > 1 and 2 * times > len(rows))
    return Header(False, support, cells, end, separator, not first)


def _names(cells: list[str], known: Collection[str], first: bool) -> bool:
    """A later row with a number in it is data."""
    numbered = not first and any(cell.strip().isdigit() for cell in cells)
    return not numbered and any(field_name(cell) in known for cell in cells)


def _filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells[1:])


def csv_records(file: TextFile, header: Header, faults: Faults) -> Iterator[tuple[int, object]]:
    names, body = header.cells, islice(file.lines(), header.end, None)
    spaced = len(names) > 1 and names[-1].startswith(" ")  # typed by hand, as `id, text`
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=spaced, strict=True)
    while True:
        line = header.end + reader.line_num + 1
        where = f"{file.name}, line {line}"
        with faults:
            try:
                if (cells := next(reader, None)) is None:
                    return
            except csv.Error as error:
                fault = RdkError(f"{where}: not valid CSV: {error}")
                raise too_long(where) if "field limit" in str(error) else fault from error
            if "".join(cells[len(names) :]).strip():
                raise RdkError(f"{where}: {len(cells)} cells under {len(names)} columns")
            if file.checked("".join(cells), line).strip() and cells != names:
                pairs = zip(names, cells + [""] * len(names), strict=False)
                yield line, {name: cell for name, cell in pairs if name.strip()}


def parquet_records(path: Path) -> Iterator[tuple[int, object]]:
    import pyarrow  # slow to import, and other files do not need it
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(64))
            yield from enumerate(rows, 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise RdkError(f"{path} is not a whole Parquet file: {first_line(error)}") from error
