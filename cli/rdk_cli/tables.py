"""Tables that fit a terminal: text wraps, and figures that find no room go on in a table below."""

from collections.abc import Container, Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

_GAP = 3  # beside each column, and one more at the edge
_NARROWEST = 14
_UNBROKEN = 28  # no figure with its interval is longer


def fitted(lines: Sequence[Sequence[str]], left: Container[int], width: int) -> Iterator[Table]:
    """`lines` begin with the header. Each table repeats the first column."""
    columns = list(zip(*lines, strict=True))
    whole = [max(map(cell_len, column)) for column in columns]
    least = [_least(column) for column in columns]
    room = width - 1 - 2 * _GAP
    least[0] = max(min(least[0], room - max(least[1:], default=0)), min(least[0], room // 3), 1)
    least[1:] = [max(min(own, room - least[0]), 1) for own in least[1:]]

    # The first column wraps between its words if that saves a table.
    word = max(map(cell_len, " ".join(columns[0]).split()), default=1)
    widths = range(least[0], min(least[0], max(word, _NARROWEST)) - 1, -1)
    least[0] = min(widths, key=lambda first: len(_groups([first, *least[1:]], width)))
    for group in _groups(least, width):
        table, free = Table(box=box.SIMPLE_HEAD), max(_spare(least, group, width), 0)
        for index in group:
            free -= (more := min(free, whole[index] - least[index]))
            table.add_column(
                Text(lines[0][index]),
                justify="left" if index in left else "right",
                width=least[index] + more,
                overflow="fold",
            )
        for line in lines[1:]:
            table.add_row(*(Text(line[index]) for index in group))
        yield table


def _groups(widths: Sequence[int], width: int) -> list[list[int]]:
    """The columns of each table."""
    groups = [[0]]
    for index in range(1, len(widths)):
        if len(groups[-1]) > 1 and _spare(widths, [*groups[-1], index], width) < 0:
            groups.append([0])
        groups[-1].append(index)
    return groups


def _spare(widths: Sequence[int], group: Sequence[int], width: int) -> int:
    return width - 1 - sum(widths[index] + _GAP for index in group)


def _least(column: Sequence[str]) -> int:
    """A header may wrap between its words."""
    header, *cells = column
    return min(max(map(cell_len, [*header.split(), *cells]), default=1), _UNBROKEN)
