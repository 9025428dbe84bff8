"""`rdk build`, `rdk count`, `rdk merge` and `rdk show`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rdk
from rdk_cli import options as o
from rdk_cli.console import print_json, reporting, showing_progress
from rdk_cli.summary import summarise

_ENGINE = "Fitting from SGLang"


def build(
    out: o.BundleOut,
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="The target: a hub name or a folder.")
    ] = None,
    draft: Annotated[
        str | None,
        Option(help="A small LM with the same tokenizer, or an EAGLE or EAGLE-3 checkpoint."),
    ] = None,
    data: o.Sources = None,
    tokens: Annotated[
        int | None,
        Option(help="Tokens of calibration text.", show_default="20,000 on the CPU, else 400,000"),
    ] = None,
    size: o.MapSize = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    weight: o.Weights = None,
    column: o.Column = None,
    skip_bad: o.SkipBad = False,
    all_turns: o.AllTurns = False,
    from_record: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Fit on what --speculative-rdk-record gathered.",
            rich_help_panel=_ENGINE,
        ),
    ] = None,
    engine: Annotated[
        str,
        Option(
            metavar="transformers|sglang",
            help="sglang records while it answers the built-in prompts, or those in --data.",
            rich_help_panel=_ENGINE,
        ),
    ] = "transformers",
    server_args: Annotated[
        str,
        Option(metavar="FLAGS", help="More flags for SGLang, in quotes.", rich_help_panel=_ENGINE),
    ] = "",
) -> None:
    """Build token maps, weaker-drafter probabilities and, with --draft, the sketch head.

    With no --data, the target writes its own calibration text.
    """
    with reporting():
        corpus = o.corpus(data, weight, column, skip_bad, all_turns)
        if engine not in ("transformers", "sglang"):
            raise rdk.RdkError(f"unknown engine {engine!r}: choose transformers or sglang")
        if server_args and engine != "sglang":
            raise rdk.RdkError("--server-args needs --engine sglang")
        with showing_progress() as progress:
            if from_record is not None:
                if draft or data or tokens or dtype or engine == "sglang":
                    raise rdk.RdkError(
                        "--from-record takes no --draft, --data, --tokens, --dtype or --engine"
                    )
                bundle = rdk.build_from_record(
                    from_record,
                    out,
                    model=model,
                    size=size,
                    device=device,
                    trust_remote_code=trust_remote_code,
                    progress=progress,
                )
            elif model is None:
                raise rdk.RdkError("name the target MODEL, or give --from-record")
            elif engine == "sglang":
                bundle = rdk.build_in_sglang(
                    model,
                    out,
                    draft=draft,
                    data=corpus,
                    tokens=tokens,
                    size=size,
                    device=device,
                    dtype=dtype,
                    trust_remote_code=trust_remote_code,
                    server_args=_split(server_args),
                    progress=progress,
                )
            else:
                bundle = rdk.build(
                    model,
                    out,
                    draft=draft,
                    data=corpus,
                    tokens=tokens,
                    size=size,
                    device=device,
                    dtype=dtype,
                    trust_remote_code=trust_remote_code,
                    progress=progress,
                )
        summarise(bundle)


def _split(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise rdk.RdkError(f"cannot read --server-args: {error}") from error


def count(
    model: o.Model,
    data: o.Sources,
    out: o.BundleOut,
    tokens: Annotated[int | None, Option(help="Stop after this many.", show_default="all")] = None,
    size: o.MapSize = None,
    trust_remote_code: o.Trust = False,
    weight: o.Weights = None,
    column: o.Column = None,
    skip_bad: o.SkipBad = False,
    all_turns: o.AllTurns = False,
) -> None:
    """Count token frequencies with the tokenizer alone. Downloads no weights."""
    with reporting():
        corpus = o.corpus(data, weight, column, skip_bad, all_turns)
        with showing_progress() as progress:
            bundle = rdk.count(
                model,
                out,
                data=corpus,
                tokens=tokens,
                size=size,
                trust_remote_code=trust_remote_code,
                progress=progress,
            )
        summarise(bundle)


def merge(
    bundles: Annotated[list[Path], Argument(metavar="DIR...", help="Bundles of one tokenizer.")],
    out: o.BundleOut,
    size: Annotated[
        str | None,
        Option(metavar="K|P%", help="Ids in each map.", show_default="the first bundle's"),
    ] = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
) -> None:
    """Add the statistics of separate runs."""
    with reporting():
        summarise(
            rdk.merge(bundles, out, size=size, device=device, trust_remote_code=trust_remote_code)
        )


def show(bundle: o.BundleIn, as_json: o.Json = False) -> None:
    """Summarise a bundle."""
    with reporting():
        opened = rdk.open_bundle(bundle)
        if as_json:
            print_json(opened.manifest)
        else:
            summarise(opened, details=True)
