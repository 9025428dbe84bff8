"""`rdk count`."""

from typing import Annotated

from typer import Context, Option

import rdk
from rdk.arguments import check_tokens
from rdk_cli import options as o
from rdk_cli.console import showing_progress
from rdk_cli.show import summarise


def command(
    context: Context,
    model: o.Model,
    data: o.Sources,
    out: o.BundleOut,
    tokens: Annotated[
        int | None,
        Option(help="Stop after this many.", show_default="all", callback=o.each(check_tokens)),
    ] = None,
    size: o.MapSize = None,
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
) -> None:
    """Count token frequencies with the tokenizer alone. Downloads no weights."""
    corpus = o.corpus(data, context.params)
    with showing_progress(f"Counting into {out}") as progress:
        bundle = rdk.count(
            model,
            out,
            data=corpus,
            tokens=tokens,
            size=size,
            trust_remote_code=trust_remote_code,
            force=force,
            progress=progress,
        )
    summarise(bundle)
