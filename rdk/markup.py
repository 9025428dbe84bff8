"""Users' text stays text, in each format that has markup."""

import re

from rdk.printing import printable


def one_line(text: object) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def markdown(text: object) -> str:
    """Safe in a paragraph or a table's cell, unless it begins a line."""
    text = re.sub("(?<= ) ", "\xa0", one_line(text))  # or a token of spaces would shrink to one
    return re.sub(r"[\\`*_<>|~&$!#@]|\](?=[(\[:])|:(?=\S)|(?<=www)\.", r"\\\g<0>", text)


def fenced(code: str) -> str:
    """A block of Markdown that nothing in `code` can close."""
    fence = _fence(code, 3)
    return f"{fence}sh\n{printable(code)}\n{fence}"


def code_span(code: str) -> str:
    """The same within a line, outside a table. It can be copied from the source as it is."""
    fence, padding = _fence(code, 1), " " * ("`" in code or not code)
    return f"{fence}{padding}{one_line(code)}{padding}{fence}"


def _fence(code: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", code))])
