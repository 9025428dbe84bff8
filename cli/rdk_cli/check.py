"""`rdk check`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import rdk
from rdk.arguments import check_model, check_tokens
from rdk_cli import options as o
from rdk_cli.console import begin, print_json, say, show_table, warn


def command(
    context: Context,
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="A map, a probability file or a bundle.",
            parser=o.path_or_repo,
            callback=o.a_path_or_repo,
        ),
    ],
    model: Annotated[
        str, Option(help="The target that it is meant for.", callback=o.each(check_model))
    ],
    data: o.Sources = None,
    tokens: Annotated[
        int, Option(help="Tokens of --data to measure coverage on.", callback=o.each(check_tokens))
    ] = 1_000_000,
    values: o.Values = None,
    as_json: o.Json = False,
    trust_remote_code: o.Trust = False,
    column: o.Column = None,
    skip_bad: o.SkipBad = False,
    all_turns: o.AllTurns = False,
    encoding: o.Encoding = None,
    ignore: o.Ignore = None,
    rename: o.Rename = None,
    chat_template_kwargs: o.TemplateOptions = None,
) -> None:
    """Judge a file from any tool against a model. Loads no weights."""
    corpus = o.corpus(data, context.params)
    begin(f"Checking {file}")
    verdict = rdk.check(
        file, model, data=corpus, tokens=tokens, values=values, trust_remote_code=trust_remote_code
    )
    if as_json:
        print_json(asdict(verdict))
        return
    for warning in verdict.warnings:
        warn(warning)
    say(f"{file}: no errors ({verdict.kind}, {verdict.size:,} entries)")
    if rows := [
        [name, f"{c.tokens:,}", f"{c.percent:.1f}%"] for name, c in verdict.coverage.items()
    ]:
        show_table(["script", "tokens", "coverage"], rows)
