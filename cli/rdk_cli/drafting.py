"""`rdk generate` and `rdk compare`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rdk
from rdk.printing import printable
from rdk_cli import options as o
from rdk_cli.comparison import check_report_path, present
from rdk_cli.console import out, print_json, reporting, say, showing_progress

_COLD = "bold magenta"


def generate(
    bundle: o.BundleIn,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="What to ask; - reads standard input.")],
    head: Annotated[
        str | None, Option(metavar="NAME", help=o.HEAD_NAMES, show_default="sketch")
    ] = None,
    max_new_tokens: int = 128,
    as_json: o.Json = False,
    temperature: o.Temperature = 0.0,
    top_p: o.TopP = 1.0,
    top_k: o.TopK = None,
    seed: o.Seed = 0,
    tree: o.Tree = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
) -> None:
    """Answer a prompt by speculative decoding. Accepted out-of-vocabulary drafts are coloured."""

    def stream(text: str, cold: bool) -> None:
        if not as_json:
            out.print(printable(text), style=_COLD if cold else None, end="")

    with reporting():
        result = rdk.generate(
            bundle,
            sys.stdin.read() if prompt == "-" else prompt,
            head=head,
            tree=tree,
            sampling=rdk.Sampling(temperature, top_p, top_k),
            max_new_tokens=max_new_tokens,
            seed=seed,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            on_text=stream,
        )
    if as_json:
        print_json(asdict(result))
        return
    say(f"\n\n{len(result.token_ids)} tokens at {result.tokens_per_second:.1f} tokens/s; ", end="")
    out.print(f"{len(result.out_of_vocabulary)} accepted out-of-vocabulary drafts", style=_COLD)
    say(
        f"accept length: min {result.min_accept_length}, mean {result.mean_accept_length:.2f}, "
        f"max {result.max_accept_length} ({result.head} head, {result.tree})"
    )


def compare(
    bundle: o.BundleIn,
    prompts: Annotated[
        list[str] | None,
        Option(
            metavar="SOURCE",
            help=f"{o.SOURCE_HELP} Plain text has a prompt on each line.",
            show_default="128 built-in ones",
        ),
    ] = None,
    limit: Annotated[
        int | None, Option(help="Use a stratified sample of this many prompts.")
    ] = None,
    head: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"{o.HEAD_NAMES}. Repeatable.", show_default="all"),
    ] = None,
    maps: Annotated[
        list[Path] | None, Option("--map", metavar="FILE", help="A token map to try. Repeatable.")
    ] = None,
    size: Annotated[
        list[str] | None,
        Option(
            metavar="K|P%", help="A size to cut a map at. Repeatable.", show_default="the bundle's"
        ),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(
            metavar="freq|var|mean|blend",
            help="A ranking to cut. Repeatable.",
            show_default="blend",
        ),
    ] = None,
    probs: Annotated[
        Path | None,
        Option(metavar="FILE", help="Weaker-drafter probabilities.", show_default="the bundle's"),
    ] = None,
    decode: Annotated[bool, Option("--decode", help="Also measure true accept length.")] = False,
    max_new_tokens: int = 64,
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
    with reporting():
        check_report_path(report)
        with showing_progress() as progress:
            comparison = rdk.compare(
                bundle,
                prompts=o.corpus(prompts, None, column, skip_bad),
                limit=limit,
                heads=head or [],
                maps=maps or [],
                sizes=size or [],
                by=by or [],
                probs=probs,
                decode=decode,
                tree=tree,
                sampling=rdk.Sampling(temperature, top_p, top_k),
                max_new_tokens=max_new_tokens,
                seed=seed,
                device=device,
                dtype=dtype,
                trust_remote_code=trust_remote_code,
                progress=progress,
            )
        present(comparison, as_json, report)
