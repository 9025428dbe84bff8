"""`rdk estimate`."""

from typing import Annotated

from typer import Option

import rdk
from rdk.drafters.kinds import MTP, SMALL
from rdk.drafters.outline import STAND_IN
from rdk.evaluate.cards import SHEETS
from rdk.serving.engine import launcher_of
from rdk_cli import options as o
from rdk_cli.console import print_json, say, show_facts

_WORTH = 1.02  # two starts of one engine differ by more
_KINDS = {MTP: "an MTP layer", SMALL: "a small model", "EAGLE3": "EAGLE-3", "DFLASH": "DFlash"}


def command(
    model: o.Model,
    draft: Annotated[
        str | None,
        Option(metavar="MODEL", help="The drafter.", show_default="the model's own MTP layer"),
    ] = None,
    batch: Annotated[int, Option(help="Requests at a time.")] = 1,
    context: Annotated[int, Option(help="Tokens that each request has so far.")] = 1024,
    gpu: Annotated[str, Option(metavar="|".join(SHEETS), help="What it will run on.")] = "H100",
    tp: Annotated[
        int | None, Option(help="How many of those.", show_default="the fewest that hold it")
    ] = None,
    tree: o.Tree = None,
    as_json: o.Json = False,
) -> None:
    """Would RDK help this model? Answers from the configs, and downloads no weights."""
    found = rdk.estimate(model, draft, batch=batch, tree=tree, context=context, gpu=gpu, tp=tp)
    if as_json:
        return print_json(found.to_json())
    say(_answer(found) + "\n")
    show_facts({f"{name}:": fact for name, fact in _facts(found).items()}, 14)
    for engine, own in found.engines.items():
        name = launcher_of(engine).NAME
        pair = "such a pair" if found.draft == STAND_IN else "this pair"
        if own.supported:
            say(f"\n{name} supports {pair}: about {own.speedup:.2f}× with drafts of {own.tree}.")
            say(f"  {own.command}")
        else:
            say(f"\n{name} does not support {pair}: {own.reason}.")
    return None


def _answer(found: "rdk.Forecast") -> str:
    if not any(own.supported for own in found.engines.values()):
        return "No: neither engine serves this pair with RDK's head."
    verdict = "Yes" if found.speedup >= _WORTH else "Not by time alone"
    where = f"at batch {found.batch:,} on {f'{found.tp} × ' * (found.tp > 1)}{found.gpu}"
    where += ", if you have an EAGLE drafter for it" * (found.draft == STAND_IN)
    more = "RDK's head may also get more drafts accepted"
    if found.algorithm == "EAGLE3":
        more = "For EAGLE-3, most of the gain is in drafts accepted"
    lines = [f"{verdict}: about {found.speedup:.2f}× the speed, from the head's time, {where}."]
    if found.gpu_speedup > 1.05 * found.speedup or found.speedup < _WORTH <= found.gpu_speedup:
        lines.append(
            "The engine's own work on the CPU limits that. A faster CPU than the one that we "
            f"measured would allow up to {found.gpu_speedup:.2f}×."
        )
    return "\n".join([*lines, f"{more}, which configs cannot tell: `rdk bench` measures both."])


def _facts(found: "rdk.Forecast") -> dict[str, str]:
    weights = f"{found.parameters / 1e9:,.2f}B parameters"
    if found.active_parameters < found.parameters:
        weights += f", {found.active_parameters / 1e9:,.2f}B of them for each token"
    kind, each = _KINDS.get(found.algorithm, found.algorithm), " on each GPU" * (found.tp > 1)
    drafter = "none given, so one of the usual size" if found.draft == STAND_IN else found.draft
    return {
        "Target": f"{found.target} ({weights})",
        "Drafter": f"{drafter} ({kind}), with drafts of {found.tree}",
        "Its head": f"{found.head_rows:,} × {found.head_width:,} in {found.head_format}: "
        f"{found.head_us:,.0f} µs, where RDK's takes {found.rdk_head_us:,.0f} µs",
        "Head's share": f"{found.head_share_of_step:.0%} of a draft step of {found.step_us:,.0f} "
        f"µs, and {found.head_share_of_cycle:.0%} of a cycle of {found.cycle_us / 1000:,.1f} ms",
        "GPU busy": f"for {found.gpu_us / 1000:,.1f} ms of that cycle",
        "Extra memory": f"{found.auto_extra_bytes / 1e6:,.0f} MB{each} with `auto`, "
        f"or {found.extra_bytes / 1e6:,.0f} MB with a bundle",
    }
