"""`rdk map` and `rdk probs`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rdk
from rdk_cli.console import reporting, say
from rdk_cli.options import BundleIn, FileOut


def map_(
    source: Annotated[
        Path, Argument(metavar="DIR|SCORES.pt", help="A bundle, or a vector of one score a token.")
    ],
    size: Annotated[str, Option(metavar="K|P%", help="Ids to keep, or a share of the vocabulary.")],
    out: FileOut,
    by: Annotated[
        str | None,
        Option(
            metavar="freq|var|mean|blend",
            help="A bundle's statistic to rank by. blend is the recommended map's.",
            show_default="blend; freq after `rdk count`",
        ),
    ] = None,
    keep_bytes: Annotated[bool, Option(help="From a bundle, keep the single-byte tokens.")] = True,
) -> None:
    """Cut a token map of any size, without recounting."""
    with reporting():
        ids = rdk.write_map(source, out, size=size, by=by, keep_bytes=keep_bytes)
    say(f"{out}: {len(ids):,} ids")


def probs(
    bundle: BundleIn,
    out: FileOut,
    by: Annotated[
        str | None,
        Option(
            metavar="mean|freq",
            help="The target's mean probabilities, or smoothed counts.",
            show_default="mean; freq after `rdk count`",
        ),
    ] = None,
    smoothing: Annotated[float, Option(help="With freq, added to every count.")] = 1.0,
) -> None:
    """Write the weaker-drafter probability file."""
    with reporting():
        written = rdk.write_probs(bundle, out, by=by, smoothing=smoothing)
    say(f"{out}: {len(written):,} probabilities")
