"""`rdk convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import rdk
from rdk_cli import options as o
from rdk_cli.console import begin, say


def command(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="A map, an EAGLE-3 checkpoint or a GGUF.",
            parser=o.path_or_repo,
            callback=o.a_path_or_repo,
        ),
    ],
    out: o.FileOut,
    format: o.Format = None,
    vocab_size: o.VocabSize = None,
    values: o.Values = None,
    force: o.Force = False,
) -> None:
    """Write a token map in another engine's format."""
    begin(f"Reading {file}")
    ids = rdk.convert(file, out, format=format, vocab_size=vocab_size, values=values, force=force)
    say(f"{out}: {len(ids):,} ids")
