"""CSV: the flat rows of all prompts, and then those of each category."""

import csv
import io

from rdk.evaluate.results import Comparison
from rdk.printing import printable


def render(comparison: Comparison, suffix: str) -> bytes:
    rows = comparison.rows(by_category=len(comparison.results[0].categories) > 1)
    rows.sort(key=lambda row: row["category"] is not None)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([rows[0], *(map(_cell, row.values()) for row in rows)])
    return text.getvalue().encode()


def _cell(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(tuple("=+-@")) + printable(value)
