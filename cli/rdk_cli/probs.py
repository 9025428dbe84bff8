"""`rdk probs`."""

import math
from typing import Annotated

from typer import Option

import rdk
from rdk.arguments import within
from rdk_cli import options as o
from rdk_cli.console import begin, say


def command(
    bundle: o.BundleIn,
    out: o.FileOut,
    by: Annotated[
        str | None,
        Option(
            metavar="mean|freq",
            help="The target's mean probabilities, or smoothed counts.",
            show_default="mean; freq after `rdk count`",
            callback=o.among(("mean", "freq"), "source of probabilities"),
        ),
    ] = None,
    smoothing: Annotated[float, Option(help="With freq, added to every count.")] = 1.0,
    force: o.Force = False,
) -> None:
    """Write the weaker-drafter probability file."""
    within(0, math.inf, "--smoothing", smoothing)
    begin(f"Reading {bundle}")
    probs = rdk.write_probs(bundle, out, by=by, smoothing=smoothing, force=force)
    say(f"{out}: {len(probs):,} probabilities")
