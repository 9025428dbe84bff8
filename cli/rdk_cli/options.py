"""Arguments that several commands take. Each is checked as it is read, before torch is imported."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import rdk
from rdk.arguments import DTYPES, check_model, one_of, parse_size, within
from rdk.corpus.sources import check_exists
from rdk.evaluate import formats
from rdk.files import real_path
from rdk.maps import FORMATS
from rdk.store.bundle import check_replaceable
from rdk.store.hub import is_repo
from rdk.store.overwrite import check_overwrite

Check = Callable[[Any], object]


def each(check: Check) -> Check:
    """A callback that checks every value given, and changes none."""

    def callback(given: Any) -> object:
        for value in given if isinstance(given, list) else [] if given is None else [given]:
            check(value)
        return given

    return callback


def among(choices: Collection[str], what: str) -> Check:
    return each(partial(one_of, choices, what))


def counting(what: str) -> Check:
    return each(partial(within, 1, 10**9, what))


@each
def a_size(size: str) -> None:
    if parse_size(size, 10**7) < 1 or (size.endswith("%") and parse_size(size, 10**7) > 10**7):
        raise rdk.RdkError(f"a map's size must be from 1 id to 100%, not {size}")


@each
def a_path(path: Path) -> None:
    if not real_path(path).exists():
        raise rdk.RdkError(f"{path} does not exist")


def path_or_repo(name: str) -> Path:
    """`Path` drops the ./ that tells a folder from a repo."""
    return Path(name).absolute() if is_repo(Path(name)) and not is_repo(name) else Path(name)


@each
def a_path_or_repo(path: Path) -> None:
    if not is_repo(path):
        a_path(path)


@each
def _a_device(name: str) -> None:
    if not re.fullmatch(r"auto|(cpu|cuda|mps|[hnx]pu|xla|mtia|musa|mlu)(:\d+)?", name):
        raise rdk.RdkError(f"device {name!r} is not available: name cpu, cuda, cuda:1 or auto")


def _reports(context: Context, paths: list[Path] | None) -> list[Path] | None:
    for path in paths or ():
        formats.suffix_of(path)
        check_overwrite(path, context.params["force"])
    return paths


def _replaceable(context: Context, path: Path) -> Path:
    check_replaceable(path, force=context.params["force"])
    return path


MODEL_HELP = "The target: a hub name or a folder."
Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP, callback=each(check_model))]
a_bundle = each(rdk.open_bundle)
BundleIn = Annotated[
    Path,
    Argument(
        metavar="DIR",
        help="A bundle: a folder or a hub repo.",
        callback=a_bundle,
        parser=path_or_repo,
    ),
]
BundleOut = Annotated[Path, Option(metavar="DIR", help="The new bundle.", callback=_replaceable)]
FileOut = Annotated[Path, Option(metavar="FILE", help="The file to write.")]
_FORCE = "Replace files that RDK did not write, or that were changed since."
Force = Annotated[bool, Option("--force", help=_FORCE, is_eager=True)]  # other callbacks read it
Json = Annotated[bool, Option("--json", help="Print JSON.")]
_REPORT = "Write a page (.html), tables (.csv, .md, .tex) or plots (.svg, .pdf, .png). Repeatable."
Report = Annotated[list[Path] | None, Option(metavar="FILE", help=_REPORT, callback=_reports)]
MapSize = Annotated[
    str | None,
    Option(
        metavar="K|P%",
        help="Ids in each map.",
        show_default="a quarter, at most 32,768",
        callback=a_size,
    ),
]
Format = Annotated[
    str | None,
    Option(
        metavar="|".join(FORMATS),
        help="The engine that will read the map. For speculators, --out is a folder.",
        show_default="what the name of --out implies; for .pt, sglang",
        callback=among(FORMATS, "format"),
    ),
]
VocabSize = Annotated[
    int | None,
    Option(
        metavar="V", help="The model's vocab_size, if the input lacks it.", callback=counting("V")
    ),
]

Device = Annotated[
    str | None,
    Option(
        help="cpu, cuda, cuda:1, ...; auto spreads a model over all GPUs.",
        show_default="the GPU, if any",
        callback=_a_device,
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        metavar="|".join(DTYPES),
        show_default="float32 on the CPU, else bfloat16",
        callback=among(DTYPES, "dtype"),
    ),
]
Trust = Annotated[bool, Option("--trust-remote-code", help="Let a model run code of its own.")]

_reading = partial(Option, rich_help_panel="Reading data")
SOURCE_HELP = (
    "A text, JSON, JSONL, CSV or Parquet file, a folder, a pattern, - for standard input, or a "
    "dataset as NAME:CONFIG:SPLIT, such as Salesforce/wikitext:wikitext-103-raw-v1:train."
)
Sources = Annotated[
    list[str] | None,
    Option(metavar="SOURCE", help=f"{SOURCE_HELP} Repeatable.", callback=each(check_exists)),
]
Weights = Annotated[
    list[float] | None,
    _reading(help="One for each --data: how many times its tokens count."),
]
Column = Annotated[
    str | None,
    _reading(help="The field with the text, or a dotted path to it."),
]
Encoding = Annotated[str | None, _reading(help="Of text files, such as cp1250, if not Unicode.")]
SkipBad = Annotated[bool, _reading("--skip-bad", help="Skip and count bad records.")]
AllTurns = Annotated[
    bool,
    _reading("--all-turns", help="Count whole conversations, not just answers."),
]
Ignore = Annotated[
    list[str] | None,
    _reading(metavar="NAME", help="A field, type of part or role to leave out. Repeatable."),
]
Rename = Annotated[
    list[str] | None,
    _reading(
        metavar="OLD=NEW",
        help="Read a field, type of part or role as a known one: agent=assistant. Repeatable.",
    ),
]


def template_options(text: str | None) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(options := json.loads(text or "{}"), dict):
            return options
    raise rdk.RdkError(
        f'--chat-template-kwargs takes a JSON object such as {{"enable_thinking": false}}, '
        f"not {text}"
    )


TemplateOptions = Annotated[
    str | None,
    Option(
        metavar="JSON",
        help='For the chat template, such as {"enable_thinking": false}.',
        callback=each(template_options),
    ),
]


def corpus(sources: list[str] | None, given: Mapping[str, Any]) -> "rdk.Corpus":
    """From whichever of the options above a command has. `given` are its parameters."""
    pairs = [pair.partition("=") for pair in given.get("rename") or ()]
    if wrong := ["".join(pair) for pair in pairs if not all(pair)]:
        raise rdk.RdkError(f"--rename takes OLD=NEW, such as agent=assistant, not {wrong[0]}")
    return rdk.Corpus(
        sources or [],
        given.get("weight") or [],
        chat_template_kwargs=template_options(given.get("chat_template_kwargs")),
        ignore=given.get("ignore") or (),
        rename={old: new for old, _, new in pairs},
        **{
            key: given[key]
            for key in ("column", "skip_bad", "all_turns", "encoding")
            if key in given
        },
    )


_decoding = partial(Option, rich_help_panel="Decoding")
Temperature = Annotated[float, _decoding(help="0 is greedy.")]
TopP = Annotated[float, _decoding(help="Sample from this much of the mass.")]
TopK = Annotated[int | None, _decoding(help="Sample from this many tokens.")]
_a_seed = each(partial(within, -(2**62), 2**62, "--seed"))
Seed = Annotated[int, _decoding(help="For sampling.", callback=_a_seed)]
NewTokens = Annotated[int, Option(callback=counting("--max-new-tokens"))]
Tree = Annotated[
    str | None,
    _decoding(
        metavar="STEPS/TOPK/TOKENS",
        help="The draft's shape. Top-k 1 is a chain.",
        show_default="5/8/64; 3/1/4 for a small LM",
        callback=each(lambda shape: rdk.TreeShape.parse(shape, "")),
    ),
]

Values = Annotated[
    str | None,
    Option(
        metavar="ids|offsets",
        help="What the file holds, where that cannot be told.",
        callback=among(("ids", "offsets"), "kind of values"),
    ),
]


def decoding(given: dict[str, Any]) -> dict[str, Any]:
    """From a command's options, the arguments that `rdk.generate` and `rdk.compare` share."""
    same = ("tree", "max_new_tokens", "seed", "device", "dtype", "trust_remote_code")
    sampling = rdk.Sampling(given["temperature"], given["top_p"], given["top_k"])
    return {"sampling": sampling, **{name: given[name] for name in same}}
