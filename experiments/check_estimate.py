"""`rdk estimate` and `rdk compare` against what the other experiments have timed. No GPU."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import typer

import rdk
from experiments.common import RESULTS
from experiments.random_models import SHAPES
from experiments.served.models import Shape
from rdk.drafters.kinds import TreeShape
from rdk.drafters.outline import Outline
from rdk.evaluate.cards import Card
from rdk.evaluate.cycle import Cycle

_LLAMA = SHAPES["llama-3.1-8b"] | dict(architectures=["LlamaForCausalLM"])
_EAGLE = _LLAMA | dict(architectures=["LlamaForCausalLMEagle"], num_hidden_layers=1)
_CASE = ("draft", "tree", "batch")

Json = dict[str, Any]


class Check(NamedTuple):
    what: str
    case: str
    measured: float
    estimated: float

    @property
    def error(self) -> float:
        return self.estimated / self.measured - 1


def _read(name: str) -> tuple[Card, Json]:
    content = json.loads((RESULTS / f"{name}.json").read_text())
    card = Card.known_as(content["machine"]["device"])
    assert card is not None
    return card, content


@contextmanager
def _folders(target: Json, draft: Json) -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        for folder, config in ((one, target), (other, draft)):
            Path(folder, "config.json").write_text(json.dumps(config))
        yield one, other


def _estimate(target: Json, draft: Json, **setting: Any) -> rdk.Forecast:
    with _folders(target, draft) as pair:
        return rdk.estimate(*pair, **setting)


def llama_cycles() -> Iterator[Check]:
    card, content = _read("sglang_draft_time")
    for full in filter(lambda row: row["head"] == "full", content["results"]):
        tree, batch = full["tree"], full["batch"]
        alike = [row for row in content["results"] if (row["tree"], row["batch"]) == (tree, batch)]
        sketches = [row for row in alike if row["head"].startswith("sketch")]
        found = _estimate(_LLAMA, _EAGLE, gpu=card.name, tree=tree, batch=batch, context=200)
        case, steps = f"8B, {card.name}, {tree}, batch {batch}", int(tree.split("/")[0])
        gain = full["cycle_ms"] / fmean(row["cycle_ms"] for row in sketches)
        yield Check("draft, ms", case, full["draft_ms"], steps * found.step_us / 1000)
        yield Check("cycle, ms", case, full["cycle_ms"], found.cycle_us / 1000)
        yield Check("speed-up", case, gain, found.speedup)


def served_cycles() -> Iterator[Check]:
    """`auto`'s cycle over stock's, with the models of `experiments.served`."""
    card, content = _read("served_speed")
    target = _LLAMA | Shape()._asdict() | dict(num_hidden_layers=30, head_dim=64)
    eagle3 = target | dict(architectures=["LlamaForCausalLMEagle3"], num_hidden_layers=1)
    del target["draft_vocab_size"]
    for row in content["results"]:
        if (row["figure"], row["drafter"], row.get("heat")) == ("cycle, ms", "eagle3", 0):
            tree, batch = f"{row['steps']}/1/{row['steps'] + 1}", row["clients"]
            found = _estimate(target, eagle3, gpu=card.name, tree=tree, batch=batch, context=200)
            case = f"{row['engine']}, {card.name}, {tree}, batch {batch}"
            yield Check("served cycle, ms", case, row["stock"], found.cycle_us / 1000)
            yield Check("ratio of cycles", case, row["ratio"], 1 / found.speedup)


def _by_case(rows: list[Json]) -> dict[tuple[Any, ...], dict[str, Json]]:
    cases: dict[tuple[Any, ...], dict[str, Json]] = {}
    for row in rows:
        cases.setdefault(tuple(row[key] for key in _CASE), {})[row["head"]] = row
    return cases


def small_cycles() -> Iterator[Check]:
    card, content = _read("cycle_time")
    for (draft, tree, batch), rows in _by_case(content["results"]).items():
        row = rows.get("full") or rows["auto"]
        configs = content["configs"][row["target"]], content["configs"][draft]
        found = _estimate(*configs, gpu=card.name, tree=tree, batch=batch, context=row["context"])
        estimated = found.cycle_us / (1 if "full" in rows else found.speedup) / 1000
        case = f"{row['target']}, {draft}, {tree}, batch {batch}"
        yield Check("cycle, ms", case, fmean(row["cycle_ms"]), estimated)


def _promised(card: Card, content: Json) -> Iterator[tuple[Json, dict[str, Json], float]]:
    """Each row that `rdk compare` gave on the GPU, the engine's rows for that case, and the gain
    that today's model of a cycle makes of its accept length and its head's time."""
    timed = _by_case(content["results"])
    for (draft, tree, batch), rows in _by_case(content["promised"]).items():
        real = timed[draft, tree, batch]
        target, context = real["full"]["target"], real["full"]["context"]
        with _folders(content["configs"][target], content["configs"][draft]) as folders:
            pair = Outline.of(*folders)
        stacks = pair.target_stack(context), pair.drafter_stack(context)
        cycle = Cycle(card, *stacks, TreeShape.parse(tree, pair.kind), False, batch, context)
        speeds = {k: x["expected_length"] / cycle.whole(x["microseconds"]) for k, x in rows.items()}
        yield from ((row, real, speeds[head] / speeds["full"]) for head, row in rows.items())


def promises() -> Iterator[Check]:
    full, boosted = _read("bench_ablate")[1]["results"]
    for row, real, gain in _promised(*_read("cycle_time")):
        own, case = real[row["head"]], "{draft}, {tree}, batch {batch}, {head}".format(**row)
        yield Check("accept length", case, own["accept_length"], row["expected_length"])
        if own is not real["full"]:
            for ours, theirs in product(own["token_ms"], real["full"]["token_ms"]):
                yield Check("two starts", case, theirs / ours, gain)
        if case == "eagle, 5/8/64, batch 1, boosted":
            yield Check("bench --ablate", case, full["token_ms"] / boosted["token_ms"], gain)


def main() -> None:
    for check in [*served_cycles(), *llama_cycles(), *small_cycles(), *promises()]:
        what, case, measured, estimated = check
        print(f"{what:<19}{case:<54}{measured:>9.3f}{estimated:>9.3f}{check.error:>+7.0%}")


if __name__ == "__main__":
    typer.run(main)
