"""`rdk map`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rdk
from rdk.arguments import within
from rdk.maps import RANKINGS
from rdk_cli import options as o
from rdk_cli.console import begin, say


def command(
    source: Annotated[
        Path,
        Argument(
            metavar="DIR|SCORES.pt",
            help="A bundle, or one score for each token.",
            parser=o.path_or_repo,
            callback=o.a_path_or_repo,
        ),
    ],
    out: o.FileOut,
    size: Annotated[
        str | None,
        Option(
            metavar="K|P%", help="Ids to keep, or a share of the vocabulary.", callback=o.a_size
        ),
    ] = None,
    coverage: Annotated[
        float | None, Option(help="In place of --size: the share of the text to cover, as 0.99.")
    ] = None,
    by: Annotated[
        str | None,
        Option(
            metavar="freq|var|mean|blend",
            help="A bundle's statistic to rank by. blend is the recommended map's.",
            show_default="blend; freq after `rdk count`",
            callback=o.among(RANKINGS, "ranking"),
        ),
    ] = None,
    keep_bytes: Annotated[bool, Option(help="From a bundle, keep the single-byte tokens.")] = True,
    format: o.Format = None,
    vocab_size: o.VocabSize = None,
    force: o.Force = False,
) -> None:
    """Cut a token map of any size, without recounting."""
    if (size is None) == (coverage is None):
        raise rdk.RdkError("give either --size or --coverage")
    within(0, 1, "--coverage, a share such as 0.99,", coverage)
    begin(f"Cutting a map from {source}")
    ids = rdk.write_map(
        source,
        out,
        size=size,
        coverage=coverage,
        by=by,
        keep_bytes=keep_bytes,
        format=format,
        vocab_size=vocab_size,
        force=force,
    )
    say(f"{out}: {len(ids):,} ids")
