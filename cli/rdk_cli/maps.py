"""`rdk map`, `rdk probs`, `rdk convert` and `rdk check`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rdk
from rdk_cli import options as o
from rdk_cli.console import print_json, reporting, say, show_table, warn

Format = Annotated[
    str | None,
    Option(
        metavar="sglang|d2t|speculators|trtllm|json|txt",
        help="The engine that will read the map. For speculators, --out is a folder.",
        show_default="sglang, unless --out ends in .json or .txt",
    ),
]
VocabSize = Annotated[
    int | None,
    Option(metavar="V", help="The model's vocab_size, where the input does not tell it."),
]


def map_(
    source: Annotated[
        Path, Argument(metavar="DIR|SCORES.pt", help="A bundle, or one score for each token.")
    ],
    out: o.FileOut,
    size: Annotated[
        str | None, Option(metavar="K|P%", help="Ids to keep, or a share of the vocabulary.")
    ] = None,
    coverage: Annotated[
        float | None, Option(help="In place of --size: the share of the text to cover, as 0.99.")
    ] = None,
    by: Annotated[
        str | None,
        Option(
            metavar="freq|var|mean|blend",
            help="A bundle's statistic to rank by. blend is the recommended map's.",
            show_default="blend; freq after `rdk count`",
        ),
    ] = None,
    keep_bytes: Annotated[bool, Option(help="From a bundle, keep the single-byte tokens.")] = True,
    format: Format = None,
    vocab_size: VocabSize = None,
) -> None:
    """Cut a token map of any size, without recounting."""
    with reporting():
        ids = rdk.write_map(
            source,
            out,
            size=size,
            coverage=coverage,
            by=by,
            keep_bytes=keep_bytes,
            format=format,
            vocab_size=vocab_size,
        )
    say(f"{out}: {len(ids):,} ids")


def probs(
    bundle: o.BundleIn,
    out: o.FileOut,
    by: Annotated[
        str | None,
        Option(
            metavar="mean|freq",
            help="The target's mean probabilities, or smoothed counts.",
            show_default="mean; freq after `rdk count`",
        ),
    ] = None,
    smoothing: Annotated[float, Option(help="With freq, added to every count.")] = 1.0,
) -> None:
    """Write the weaker-drafter probability file."""
    with reporting():
        written = rdk.write_probs(bundle, out, by=by, smoothing=smoothing)
    say(f"{out}: {len(written):,} probabilities")


def convert(
    file: Annotated[Path, Argument(metavar="FILE", help="A map, an EAGLE-3 checkpoint or a GGUF.")],
    out: o.FileOut,
    format: Format = None,
    vocab_size: VocabSize = None,
    values: o.Values = None,
) -> None:
    """Write a token map in another engine's format."""
    with reporting():
        ids = rdk.convert(file, out, format=format, vocab_size=vocab_size, values=values)
    say(f"{out}: {len(ids):,} ids")


def check(
    file: Annotated[Path, Argument(metavar="FILE", help="A map, a probability file or a bundle.")],
    model: Annotated[str, Option(help="The target that it is meant for.")],
    data: o.Sources = None,
    tokens: Annotated[int, Option(help="Tokens of --data to measure coverage on.")] = 1_000_000,
    values: o.Values = None,
    as_json: o.Json = False,
    trust_remote_code: o.Trust = False,
    column: o.Column = None,
    skip_bad: o.SkipBad = False,
    all_turns: o.AllTurns = False,
) -> None:
    """Judge a file from any tool against a model. Loads no weights."""
    with reporting():
        corpus = o.corpus(data, None, column, skip_bad, all_turns)
        verdict = rdk.check(
            file,
            model,
            data=corpus,
            tokens=tokens,
            values=values,
            trust_remote_code=trust_remote_code,
        )
    if as_json:
        print_json(asdict(verdict))
        return
    for warning in verdict.warnings:
        warn(warning)
    say(f"{file}: no errors ({verdict.kind}, {verdict.size:,} entries)")
    if verdict.coverage:
        rows = [
            [name, f"{c.tokens:,}", f"{c.percent:.1f}%"] for name, c in verdict.coverage.items()
        ]
        show_table(["script", "tokens", "coverage"], rows)
