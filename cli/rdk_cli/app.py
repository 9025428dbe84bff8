"""The commands, put together. Nothing imported from here may import torch."""

import importlib
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import rdk
from rdk_cli.console import reporting

_PANELS = {
    "Bundles": ["build", "count", "merge", "show", "push"],
    "Files for engines": ["map", "probs", "convert", "check"],
    "Measuring": ["estimate", "generate", "compare", "bench", "cache"],
}


class _Reporting(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with reporting():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Reporting, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for panel, names in _PANELS.items():
    for name in names:
        module = importlib.import_module(f"rdk_cli.{name}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        app.command(name, rich_help_panel=panel, context_settings=settings)(module.command)


def _version(asked: bool) -> None:
    if asked:
        print(rdk.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show it.")] = False,
) -> None:
    """Reduced draft vocabularies and fast draft heads for speculative decoding."""
