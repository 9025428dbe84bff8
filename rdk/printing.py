"""Users' text stays text, wherever it is shown."""

import re

# What a terminal obeys, what reorders a line, and what cannot be encoded.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """With control characters spelt out, apart from tabs and newlines."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))
