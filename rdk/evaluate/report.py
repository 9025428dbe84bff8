"""A comparison as a file, in the format that its name asks for."""

import importlib
import warnings
from pathlib import Path

from rdk.errors import RdkWarning
from rdk.evaluate.formats import FORMATS, suffix_of
from rdk.evaluate.results import Comparison
from rdk.files import StrPath, save_bytes


def write_report(comparison: Comparison, out: StrPath) -> None:
    """Write what `compare` or `ablate` found, as the suffix of `out` says.

    .html has it all; .md and .tex the tables; .csv the flat rows; .svg, .pdf and .png the plots.
    """
    if not (suffix := suffix_of(Path(out))):
        warnings.warn(f"{out} has no suffix, so it gets HTML", RdkWarning, stacklevel=2)
    module = importlib.import_module(f"rdk.evaluate.formats.{FORMATS[suffix]}")
    save_bytes(module.render(comparison, suffix), Path(out))
