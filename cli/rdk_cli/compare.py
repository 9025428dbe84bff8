"""`rdk compare`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import rdk
from rdk.corpus.sources import check_exists
from rdk.heads.registry import NAMES, check_name
from rdk.maps import RANKINGS
from rdk_cli import options as o
from rdk_cli.comparison import present
from rdk_cli.console import showing_progress


def command(
    bundle: o.BundleIn,
    prompts: Annotated[
        list[str] | None,
        Option(
            metavar="SOURCE",
            help=f"{o.SOURCE_HELP} Plain text has a prompt on each line.",
            show_default="128 built-in ones",
            callback=o.each(check_exists),
        ),
    ] = None,
    limit: Annotated[
        int | None,
        Option(
            help="Use a stratified sample of this many prompts.", callback=o.counting("--limit")
        ),
    ] = None,
    head: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help=f"{NAMES}. Repeatable.",
            show_default="all",
            callback=o.each(check_name),
        ),
    ] = None,
    maps: Annotated[
        list[Path] | None,
        Option("--map", metavar="FILE", help="A token map to try. Repeatable.", callback=o.a_path),
    ] = None,
    size: Annotated[
        list[str] | None,
        Option(
            metavar="K|P%",
            help="A size to cut a map at. Repeatable.",
            show_default="the bundle's",
            callback=o.a_size,
        ),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(
            metavar="freq|var|mean|blend",
            help="A ranking to cut. Repeatable.",
            show_default="blend",
            callback=o.among(RANKINGS, "ranking"),
        ),
    ] = None,
    probs: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Weaker-drafter probabilities.",
            show_default="the bundle's",
            callback=o.a_path,
        ),
    ] = None,
    decode: Annotated[bool, Option("--decode", help="Also measure true accept length.")] = False,
    max_new_tokens: o.NewTokens = 64,
    as_json: o.Json = False,
    report: o.Report = None,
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
) -> None:
    """Compare heads and map sizes on your prompts, and recommend one."""
    sampling = rdk.Sampling(temperature, top_p, top_k)
    with showing_progress(f"Loading the models of {bundle}") as progress:
        comparison = rdk.compare(
            bundle,
            prompts=rdk.Corpus(prompts or [], [], column, skip_bad),
            limit=limit,
            heads=head or [],
            maps=maps or [],
            sizes=size or [],
            by=by or [],
            probs=probs,
            decode=decode,
            tree=tree,
            sampling=sampling,
            max_new_tokens=max_new_tokens,
            seed=seed,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            progress=progress,
        )
    present(comparison, as_json, report)
