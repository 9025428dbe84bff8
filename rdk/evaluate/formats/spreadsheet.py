"""CSV: the flat rows of all prompts, and then those of each category."""

import csv
import io
import re

from rdk.evaluate.results import Comparison
from rdk.printing import printable
from rdk.store.overwrite import BLANK_SEAL

# A reader that splits at another separator sees no quotes, so a cell may begin after any of them.
_FORMULA = re.compile(r'(?:^|(?<=[,;\t\n]))(?=[\s"]*[-=+@＝＋－＠])')
_ORIGIN = 3  # columns, which come last


def render(comparison: Comparison, suffix: str) -> bytes:
    rows = comparison.rows(by_category=len(comparison.results[0].categories) > 1)
    rows.sort(key=lambda row: row["category"] is not None)
    names = [*rows[0]]
    names.insert(-_ORIGIN, "seal")
    writer = csv.DictWriter(text := io.StringIO(), names, BLANK_SEAL, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    return _FORMULA.sub("'", printable(value)) if isinstance(value, str) else value
