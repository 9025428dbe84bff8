"""`rdk build`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import rdk
from rdk.arguments import check_model, check_tokens
from rdk.serving.engine import LAUNCHERS
from rdk.store.manifest import RECORD
from rdk_cli import options as o
from rdk_cli.console import showing_progress
from rdk_cli.show import summarise

_ENGINES = ["transformers", *LAUNCHERS]
_ASKS = "An engine records while it answers the built-in prompts, or those in --data."
_engine = partial(Option, rich_help_panel="Fitting from an engine")


def command(
    context: Context,
    out: o.BundleOut,
    model: Annotated[
        str | None, Argument(metavar="MODEL", help=o.MODEL_HELP, callback=o.each(check_model))
    ] = None,
    draft: Annotated[
        str | None,
        Option(
            help="A small LM with the same tokenizer, or an EAGLE, EAGLE-3 or DFlash drafter.",
            callback=o.each(check_model),
        ),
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
    force: o.Force = False,
    weight: o.Weights = None,
    column: o.Column = None,
    skip_bad: o.SkipBad = False,
    all_turns: o.AllTurns = False,
    encoding: o.Encoding = None,
    ignore: o.Ignore = None,
    rename: o.Rename = None,
    chat_template_kwargs: o.TemplateOptions = None,
    from_record: Annotated[
        Path | None, _engine(metavar="DIR", help="Fit on what a server recorded here.")
    ] = None,
    engine: Annotated[
        str, _engine(metavar="|".join(_ENGINES), help=_ASKS, callback=o.among(_ENGINES, "engine"))
    ] = "transformers",
    server_args: Annotated[str, _engine(metavar="FLAGS", help="More for it, in quotes.")] = "",
) -> None:
    """Build token maps, weaker-drafter probabilities and, with --draft, the fitted heads.

    With no --data, the target writes its own calibration text.
    """
    corpus = o.corpus(data, context.params)
    check_tokens(tokens, written=engine in LAUNCHERS or not data)
    if server_args and engine not in LAUNCHERS:
        raise rdk.RdkError(f"--server-args needs --engine {' or '.join(LAUNCHERS)}")
    if from_record and (draft or data or tokens or dtype or engine in LAUNCHERS):
        raise rdk.RdkError("--from-record takes no --draft, --data, --tokens, --dtype or --engine")
    if from_record and not (from_record / RECORD).is_file():
        raise rdk.RdkError(f"{from_record} is not a record: it has no {RECORD}")
    if not (from_record or model):
        raise rdk.RdkError("name the target MODEL, or give --from-record")
    flags = _split(server_args)
    given: dict[str, Any] = dict(size=size, device=device, trust_remote_code=trust_remote_code)
    if not from_record:
        given |= dict(draft=draft, data=corpus, tokens=tokens, dtype=dtype)
    with showing_progress(f"Building {out}") as progress:
        given |= dict(force=force, progress=progress)
        if from_record:
            bundle = rdk.build_from_record(from_record, out, model=model, **given)
        elif engine in LAUNCHERS:
            bundle = rdk.build_in_engine(str(model), out, engine=engine, server_args=flags, **given)
        else:
            bundle = rdk.build(str(model), out, **given)
    summarise(bundle)


def _split(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise rdk.RdkError(f"cannot read --server-args: {error}") from error
