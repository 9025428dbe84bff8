"""`rdk merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rdk
from rdk_cli import options as o
from rdk_cli.console import begin
from rdk_cli.show import summarise


def command(
    bundles: Annotated[
        list[Path],
        Argument(metavar="DIR...", help="Bundles.", parser=o.path_or_repo, callback=o.a_bundle),
    ],
    out: o.BundleOut,
    size: Annotated[
        str | None, Option(metavar="K|P%", help="Ids in each map.", callback=o.a_size)
    ] = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    force: o.Force = False,
) -> None:
    """Add the statistics of separate runs. Unless told, maps have the first bundle's size."""
    if len(bundles) < 2:
        raise rdk.RdkError("merging needs at least two bundles")
    begin(f"Merging into {out}")
    merged = rdk.merge(
        bundles, out, size=size, device=device, trust_remote_code=trust_remote_code, force=force
    )
    summarise(merged)
