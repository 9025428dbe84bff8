"""Users' text stays text, in each format that has markup."""

import re

from rdk.printing import printable


def one_line(text: object) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def markdown(text: object) -> str:
    """Safe in a paragraph or a table's cell, unless it begins a line."""
    return re.sub(r"[\\`*_<>|~&$!#@]|\](?=[(\[:])|:(?=\S)|(?<=www)\.", r"\\\g<0>", one_line(text))


def fenced(code: str) -> str:
    """A block of Markdown that nothing in `code` can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}sh\n{printable(code)}\n{fence}"
