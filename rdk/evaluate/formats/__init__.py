"""A report's formats. Each module has `render(comparison, suffix)`, which gives the file's bytes.

The command line checks a report's name from here, without torch.
"""

from pathlib import Path

from rdk.errors import RdkError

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
SIGNATURE = "Written by RDK"
# Users keep prompts and papers under these suffixes. A report of ours says this near its start.
_OURS = {".csv": "bundle_hash", ".md": SIGNATURE, ".tex": SIGNATURE}


def suffix_of(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in FORMATS:
        *others, last = (known for known in FORMATS if known not in ("", ".htm"))
        refusal = "will not overwrite" if path.exists() else "cannot write"
        raise RdkError(f"{refusal} {path}: a report's name ends in {', '.join(others)} or {last}")
    return suffix


def check_replaceable(path: Path) -> None:
    """So that no file of the user's is lost by a slip."""
    if not (suffix := suffix_of(path)) and path.exists():
        raise RdkError(f"will not overwrite {path}: give the report a suffix, such as .html")
    if (ours := _OURS.get(suffix)) and path.is_file():
        with path.open("rb") as file:
            if (start := file.readline(10_000)) and ours.encode() not in start:
                raise RdkError(f"will not overwrite {path}: it is not a report")
