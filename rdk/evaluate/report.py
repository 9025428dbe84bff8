"""A comparison as a file, in the format that its name asks for."""

import importlib
import warnings
from pathlib import Path

from rdk.errors import RdkWarning
from rdk.evaluate.formats import FOR_PAPERS, FORMATS, suffix_of
from rdk.evaluate.local_paths import without_folders
from rdk.evaluate.results import Comparison
from rdk.files import StrPath, save_bytes
from rdk.store.overwrite import check_overwrite, sealed


def write_report(comparison: Comparison, out: StrPath, *, force: bool = False) -> None:
    """Write what `compare` or `ablate` found, as the suffix of `out` says.

    .html has it all; .md and .tex the tables; .csv the flat rows; .svg, .pdf and .png the plots.
    `force` replaces a file that is not as RDK wrote it.
    """
    suffix = suffix_of(Path(out))
    check_overwrite(Path(out), force)
    if not suffix:
        warnings.warn(f"{out} has no suffix, so it gets HTML", RdkWarning, stacklevel=2)
    if suffix in FOR_PAPERS:
        comparison = without_folders(comparison)
    module = importlib.import_module(f"rdk.evaluate.formats.{FORMATS[suffix]}")
    save_bytes(sealed(module.render(comparison, suffix)), Path(out))
