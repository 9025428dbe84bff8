"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rdk

Model = Annotated[str, Argument(metavar="MODEL", help="The target: a hub name or a folder.")]
BundleIn = Annotated[Path, Argument(metavar="DIR", help="A bundle.")]
BundleOut = Annotated[Path, Option(metavar="DIR", help="The bundle to write.")]
FileOut = Annotated[Path, Option(metavar="FILE", help="The file to write.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a report with plots.")]
MapSize = Annotated[
    str | None,
    Option(metavar="K|P%", help="Ids in each map.", show_default="a quarter, at most 32,768"),
]

Device = Annotated[
    str | None,
    Option(
        help="cpu, cuda, cuda:1, ...; auto spreads a model over all GPUs.",
        show_default="the GPU, if any",
    ),
]
Dtype = Annotated[
    str | None,
    Option(help="float32, bfloat16 or float16.", show_default="float32 on the CPU, else bfloat16"),
]
Trust = Annotated[
    bool, Option("--trust-remote-code", help="Let a model run Python code of its own.")
]

_DATA = "Reading data"
SOURCE_HELP = (
    "A text, JSON, JSONL, CSV or Parquet file, a folder, a pattern, - for standard input, or a "
    "dataset as NAME:CONFIG:SPLIT, such as Salesforce/wikitext:wikitext-103-raw-v1:train."
)
Sources = Annotated[list[str] | None, Option(metavar="SOURCE", help=f"{SOURCE_HELP} Repeatable.")]
Weights = Annotated[
    list[float] | None,
    Option(help="One for each --data: how many times its tokens count.", rich_help_panel=_DATA),
]
Column = Annotated[str | None, Option(help="The field that holds the text.", rich_help_panel=_DATA)]
SkipBad = Annotated[
    bool, Option("--skip-bad", help="Skip and count bad records.", rich_help_panel=_DATA)
]
AllTurns = Annotated[
    bool,
    Option(
        "--all-turns", help="Count whole conversations, not just answers.", rich_help_panel=_DATA
    ),
]

_DECODING = "Decoding"
Temperature = Annotated[float, Option(help="0 is greedy.", rich_help_panel=_DECODING)]
TopP = Annotated[
    float, Option(help="Sample from this much of the mass.", rich_help_panel=_DECODING)
]
TopK = Annotated[
    int | None, Option(help="Sample from this many tokens.", rich_help_panel=_DECODING)
]
Seed = Annotated[int, Option(help="For sampling.", rich_help_panel=_DECODING)]
Tree = Annotated[
    str | None,
    Option(
        metavar="STEPS/TOPK/TOKENS",
        help="The draft's shape. Top-k 1 is a chain.",
        show_default="5/8/64; 3/1/4 for a small LM",
        rich_help_panel=_DECODING,
    ),
]

Values = Annotated[
    str | None,
    Option(metavar="ids|offsets", help="What the file holds, where that cannot be told."),
]
HEAD_NAMES = (
    "full, pruned, prior, mean-row, affinity, affinity-linear, sketch, or a .py file of yours"
)


def corpus(
    data: list[str] | None,
    weights: list[float] | None = None,
    column: str | None = None,
    skip_bad: bool = False,
    all_turns: bool = False,
) -> "rdk.Corpus":
    return rdk.Corpus(data or [], weights or [], column, skip_bad, all_turns)
