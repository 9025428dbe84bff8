"""`rdk compare`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

import rdk
from rdk.corpus.sources import check_exists
from rdk.heads.registry import NAMES, check_name
from rdk.maps import RANKINGS
from rdk_cli import options as o
from rdk_cli.console import print_json, say, show_table, showing_progress
from rdk_cli.invocation import command_line
from rdk_cli.moved import Draft, Model
from rdk_cli.show import show_commands, show_reach

_PROMPTS = f"{o.SOURCE_HELP} Plain text has a prompt on each line."
_a_source, _limit, _by = o.each(check_exists), o.counting("--limit"), o.among(RANKINGS, "ranking")


def _many(metavar: str, text: str, usual: str, check: o.Check, *names: str) -> Any:
    text += " Repeatable."
    return Option(*names, metavar=metavar, help=text, show_default=usual, callback=check)


def command(
    context: Context,
    bundle: o.BundleIn,
    model: Model = None,
    draft: Draft = None,
    prompts: Annotated[list[str] | None, _many("SOURCE", _PROMPTS, "built in", _a_source)] = None,
    limit: Annotated[int | None, Option(help="Use a sample of this many.", callback=_limit)] = None,
    head: Annotated[list[str] | None, _many("NAME", f"{NAMES}.", "all", o.each(check_name))] = None,
    maps: Annotated[list[Path] | None, _many("FILE", "A token map.", "", o.a_path, "--map")] = None,
    size: Annotated[list[str] | None, _many("K|P%", "Of a map.", "the bundle's", o.a_size)] = None,
    by: Annotated[list[str] | None, _many("|".join(RANKINGS), "A ranking.", "blend", _by)] = None,
    probs: Annotated[
        Path | None, Option(metavar="FILE", help="Weaker-drafter probabilities.", callback=o.a_path)
    ] = None,
    decode: Annotated[bool, Option("--decode", help="Also measure true accept length.")] = False,
    batch: Annotated[int, Option(help="Requests at a time, for the speed.")] = 1,
    max_new_tokens: o.NewTokens = 64,
    as_json: o.Json = False,
    report: o.Report = None,
    force: o.Force = False,
    temperature: o.Temperature = 0.0,
    top_p: o.TopP = 1.0,
    top_k: o.TopK = None,
    seed: o.Seed = 0,
    tree: o.Tree = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    column: o.Column = None,
    skip_bad: o.SkipBad = False,
    encoding: o.Encoding = None,
    ignore: o.Ignore = None,
    rename: o.Rename = None,
    chat_template_kwargs: o.TemplateOptions = None,
) -> None:
    """Compare heads and map sizes on your prompts, and recommend one."""
    decoding = o.decoding(context.params)
    with showing_progress(f"Loading the models of {bundle}") as progress:
        comparison = rdk.compare(
            bundle,
            model=model,
            draft=draft,
            prompts=o.corpus(prompts, context.params),
            limit=limit,
            heads=head or [],
            maps=maps or [],
            sizes=size or [],
            by=by or [],
            probs=probs,
            decode=decode,
            batch=batch,
            progress=progress,
            **decoding,
        )
    comparison.command = command_line(context)
    present(comparison, as_json, report, force)


def present(
    comparison: "rdk.Comparison",
    as_json: bool,
    report: Path | list[Path] | None,
    force: bool = False,
) -> None:
    from rdk.evaluate import columns

    if as_json:
        print_json(comparison.to_json())
    else:
        settings = comparison.settings
        say(f"{settings['target']}: {settings['prompts']} prompts ({settings['source']})")
        show_table(*columns.main_table(comparison))
        header, rows = columns.category_table(comparison)
        if rows:
            show_table(header, rows)
        header, rows = columns.missed_table(comparison, most=6)
        if rows:
            show_table(header, rows, left=(0, 1))
        say(columns.explanation(comparison))
        if comparison.reach:
            show_reach(comparison.reach, "these answers")
        say(f"\n{comparison.advice}")
        if comparison.recommendation:
            show_commands(comparison.recommendation)
    for file in [report] if isinstance(report, Path) else report or ():
        rdk.write_report(comparison, file, force=force)
        if not as_json:
            say(f"Report: {file}")
