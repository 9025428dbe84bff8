"""Tables that fit a terminal: text wraps, and figures that find no room go on in a table below."""

from collections.abc import Container, Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

_GAP = 3  # beside each column, and one more at the edge
_UNBROKEN = 28  # no figure with its interval is longer


def fitted(lines: Sequence[Sequence[str]], left: Container[int], width: int) -> Iterator[Table]:
    """`lines` begin with the header. Each table repeats the first column."""
    columns = list(zip(*lines, strict=True))
    whole = [max(map(cell_len, column)) for column in columns]
    least = [_least(column) for column in columns]
    room = width - 1 - 2 * _GAP
    least[0] = max(min(least[0], room - max(least[1:], default=0)), min(least[0], room // 3), 1)
    least[1:] = [max(min(own, room - least[0]), 1) for own in least[1:]]

    def spare(group: list[int]) -> int:
        return width - 1 - sum(least[index] + _GAP for index in group)

    groups = [[0]]
    for index in range(1, len(columns)):
        if len(groups[-1]) > 1 and spare([*groups[-1], index]) < 0:
            groups.append([0])
        groups[-1].append(index)
    for group in groups:
        table, free = Table(box=box.SIMPLE_HEAD), max(spare(group), 0)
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


def _least(column: Sequence[str]) -> int:
    """A header may wrap between its words."""
    header, *cells = column
    return min(max(map(cell_len, [*header.split(), *cells]), default=1), _UNBROKEN)
