"""An installed engine's source as text, without the seconds that importing it takes."""

from importlib.util import find_spec
from pathlib import Path


def source_of(package, file):
    return (Path(find_spec(package).origin).parent / file).read_text()
