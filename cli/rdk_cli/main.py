"""The command's entry point. Nothing imported from here may import torch."""

import os
from typing import Annotated

import typer

import rdk
from rdk.memory import reuse_freed_memory
from rdk_cli import bundles, maps

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(bundles.build)
app.command()(bundles.count)
app.command("map")(maps.map_)
app.command()(maps.probs)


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


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    reuse_freed_memory()
    app()
