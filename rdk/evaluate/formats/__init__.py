"""A report's formats. Each module has `render(comparison, suffix)`, which gives the file's bytes
with a blank seal in them.

The command line checks a report's name from here, without torch.
"""

from pathlib import Path

from rdk.errors import RdkError
from rdk.store.overwrite import BLANK_SEAL

FORMATS = {
    ".html": "page",
    ".htm": "page",
    "": "page",  # as the first release had it
    ".csv": "spreadsheet",
    ".md": "markdown",
    ".tex": "latex",
    ".svg": "image",
    ".pdf": "image",
    ".png": "image",
}
FOR_PAPERS = (".tex", ".svg", ".pdf", ".png")  # published as they are, with comments and metadata
SIGNATURE = f"Written by RDK, {BLANK_SEAL}"


def suffix_of(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in FORMATS:
        *others, last = (known for known in FORMATS if known not in ("", ".htm"))
        refusal = "will not overwrite" if path.exists() else "cannot write"
        raise RdkError(f"{refusal} {path}: a report's name ends in {', '.join(others)} or {last}")
    return suffix
