"""`rdk show`."""

import rdk
from rdk_cli import options as o
from rdk_cli.console import print_json
from rdk_cli.summary import summarise


def command(bundle: o.BundleIn, as_json: o.Json = False) -> None:
    """Summarise a bundle."""
    opened = rdk.open_bundle(bundle)
    if as_json:
        print_json(opened.manifest)
    else:
        summarise(opened, details=True)
