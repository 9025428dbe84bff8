"""The commands, put together. Nothing imported from here may import torch."""

from collections.abc import Callable
from typing import Annotated

import typer

import rdk
from rdk_cli import bench, bundles, drafting, maps

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_PANELS: dict[str, list[Callable[..., None]]] = {
    "Bundles": [bundles.build, bundles.count, bundles.merge, bundles.show],
    "Files for engines": [maps.map_, maps.probs, maps.convert, maps.check],
    "Measuring": [drafting.generate, drafting.compare],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)
app.command(rich_help_panel="Measuring", context_settings=bench.PASSING_ON)(bench.bench)


def _show_version(asked: bool) -> None:
    if asked:
        print(rdk.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Reduced draft vocabularies and fast draft heads for speculative decoding."""
