"""`rdk estimate` against every cycle and head that the other experiments have timed. No GPU."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import typer

import rdk
from experiments.common import RESULTS
from experiments.random_models import SHAPES
from rdk.evaluate.cards import Card
from rdk.evaluate.head_time import boosted_head, own_head
from rdk.heads.sketch.setting import Setting

_LLAMA = SHAPES["llama-3.1-8b"] | dict(architectures=["LlamaForCausalLM"])
_EAGLE = _LLAMA | dict(architectures=["LlamaForCausalLMEagle"], num_hidden_layers=1)


class Check(NamedTuple):
    what: str
    case: str
    measured: float
    estimated: float


def _read(name: str) -> tuple[Card, dict[str, Any]]:
    content = json.loads((RESULTS / f"{name}.json").read_text())
    card = Card.known_as(content["machine"]["device"])
    assert card is not None
    return card, content


def _estimate(target: dict[str, Any], draft: dict[str, Any], **setting: Any) -> rdk.Forecast:
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        for folder, config in ((one, target), (other, draft)):
            Path(folder, "config.json").write_text(json.dumps(config))
        return rdk.estimate(one, other, **setting)


def heads() -> Iterator[Check]:
    card, content = _read("head_speed_cuda")
    for row in {(row["V"], row["d"], row["rows"]): row for row in content["results"]}.values():
        own = own_head(card, row["V"], row["d"], 2, row["rows"], topk=8)
        yield Check("full head, µs", f"{row['V']} × {row['d']}, {row['rows']}", row["full"], own)
    card, content = _read("context_time")
    for row in content["results"]:
        ours = boosted_head(card, row["V"], row["d"], Setting(row["rank"], 1024, 256), row["rows"])
        case = f"{row['V']} × {row['d']}, {row['rows']}"
        yield Check("boosted head, µs", case, row["boosted"], ours)


def llama_cycles() -> Iterator[Check]:
    card, content = _read("sglang_draft_time")
    by = {(row["head"], row["tree"], row["batch"]): row for row in content["results"]}
    for (head, tree, batch), row in by.items():
        if head == "full":
            found = _estimate(_LLAMA, _EAGLE, gpu=card.name, tree=tree, batch=batch, context=200)
            case, steps = f"8B, {card.name}, {tree}, batch {batch}", int(tree.split("/")[0])
            saved = row["draft_ms"] - by["sketch, rank 1280", tree, batch]["draft_ms"]
            yield Check("draft, ms", case, row["draft_ms"], steps * found.step_us / 1000)
            yield Check("cycle, ms", case, row["cycle_ms"], found.cycle_us / 1000)
            yield Check(
                "speed-up", case, row["cycle_ms"] / (row["cycle_ms"] - saved), found.speedup
            )
    card, content = _read("auto_cost")
    found = _estimate(_LLAMA, _EAGLE, gpu=card.name, tree="3/1/4", batch=8, context=640)
    case, row = f"8B, {card.name}, 3/1/4, batch 8, auto", content["results"][0]
    draft = 3 * (found.step_us - found.head_us + found.rdk_head_us)
    yield Check("draft, ms", case, row["draft_ms"], draft / 1000)
    yield Check("cycle, ms", case, row["cycle_ms"], found.cycle_us / found.speedup / 1000)


def checks() -> list[Check]:
    return [*heads(), *llama_cycles()]


def main() -> None:
    for what, case, measured, estimated in checks():
        error = estimated / measured - 1
        print(f"{what:<18}{case:<52}{measured:>9.3f}{estimated:>10.3f}{error:>+7.0%}")


if __name__ == "__main__":
    typer.run(main)
