"""`rdk build` and `rdk count`."""

from typing import Annotated

from typer import Option

import rdk
from rdk_cli.console import reporting, showing_progress
from rdk_cli.options import SOURCE_HELP, BundleOut, Device, Dtype, MapSize, Model
from rdk_cli.summary import summarise


def build(
    model: Model,
    out: BundleOut,
    draft: Annotated[
        str | None,
        Option(help="A small LM with the same tokenizer, or an EAGLE checkpoint. The head needs it."),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="SOURCE", help=SOURCE_HELP, show_default="the target writes its own"),
    ] = None,
    tokens: Annotated[
        int | None,
        Option(help="Tokens of calibration text.", show_default="20,000 on the CPU, else 400,000"),
    ] = None,
    size: MapSize = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Build token maps, weaker-drafter probabilities and the sketch head."""
    with reporting():
        with showing_progress() as progress:
            bundle = rdk.build(
                model,
                out,
                draft=draft,
                data=data or [],
                tokens=tokens,
                size=size,
                device=device,
                dtype=dtype,
                progress=progress,
            )
        summarise(bundle)


def count(
    model: Model,
    data: Annotated[list[str], Option(metavar="SOURCE", help=SOURCE_HELP)],
    out: BundleOut,
    tokens: Annotated[int | None, Option(help="Stop after this many.", show_default="all")] = None,
    size: MapSize = None,
) -> None:
    """Count token frequencies with the tokenizer alone. Downloads no weights."""
    with reporting():
        with showing_progress() as progress:
            bundle = rdk.count(model, out, data=data, tokens=tokens, size=size, progress=progress)
        summarise(bundle)
