"""`rdk generate`."""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Context, Option

import rdk
from rdk.heads.registry import NAMES, check_name
from rdk.printing import printable
from rdk_cli import options as o
from rdk_cli.console import out, print_json, say, showing_progress
from rdk_cli.moved import Draft, Model

_COLD = "bold magenta"
_LONG = 256  # tokens: a shorter prompt needs no bar
_VOCABULARIES = {"drafter": "the drafter's own {:,} tokens", "map": "the bundle's map of {:,} ids"}


def command(
    context: Context,
    bundle: o.BundleIn,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="What to ask; - reads standard input.")],
    model: Model = None,
    draft: Draft = None,
    head: Annotated[
        str | None,
        Option(metavar="NAME", help=NAMES, show_default="boosted", callback=o.each(check_name)),
    ] = None,
    max_new_tokens: o.NewTokens = 128,
    as_json: o.Json = False,
    temperature: o.Temperature = 0.0,
    top_p: o.TopP = 1.0,
    top_k: o.TopK = None,
    seed: o.Seed = 0,
    tree: o.Tree = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    chat_template_kwargs: o.TemplateOptions = None,
) -> None:
    """Answer a prompt by speculative decoding. Accepted out-of-vocabulary drafts are coloured."""

    def stream(text: str, cold: bool) -> None:
        bar.close()
        if not as_json:
            out.print(printable(text), style=_COLD if cold else None, end="")

    def reading(stage: str, done: int, total: int | None) -> None:
        if (total or 0) >= _LONG:
            progress(stage, done, total)

    decoding = o.decoding(context.params)
    decoding["chat_template_kwargs"] = o.template_options(chat_template_kwargs)
    decoding |= dict(model=model, draft=draft, head=head, on_text=stream, progress=reading)
    with ExitStack() as bar:
        progress = bar.enter_context(showing_progress(f"Loading the models of {bundle}"))
        result = rdk.generate(bundle, sys.stdin.read() if prompt == "-" else prompt, **decoding)
    if as_json:
        print_json(asdict(result))
        return
    say(f"\n\n{len(result.token_ids)} tokens at {result.tokens_per_second:.1f} tokens/s; ", end="")
    out.print(f"{len(result.out_of_vocabulary)} accepted out-of-vocabulary drafts", style=_COLD)
    vocabulary = _VOCABULARIES[result.vocabulary].format(result.vocabulary_size)
    say(f"{result.tokens_outside} of the answer's tokens lie outside {vocabulary}")
    say(
        f"accept length: min {result.min_accept_length}, mean {result.mean_accept_length:.2f}, "
        f"max {result.max_accept_length} ({result.head} head, {result.tree})"
    )
