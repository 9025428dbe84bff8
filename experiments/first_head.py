"""The head that `auto` starts with, before it has seen any traffic.

It finds starting weights for the context that cost a good drafter nothing, and measures them, the
sketch from the weights alone, and the restored rows. Choices are made on the tuning prompts and on
some built-in ones, and results are for a sample of Spec-Bench. Drafts are greedy, and answers that
loop are left out. Agreement is in percent, and its gain in points.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import typer
from torch import Tensor

from experiments.answered import STEPS, Answer, Models
from experiments.common import TUNING, record, stratified
from experiments.real_states import agreement, top_rows
from rdk.corpus.builtin import builtin_prompts
from rdk.corpus.file_reader import FileReader
from rdk.evaluate.intervals import Bootstrap, estimate, ratio
from rdk.heads.boosted.bridge import Regression
from rdk.heads.boosted.numbers import Numbers
from rdk.heads.boosted.scored import COLUMNS, Scored
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.heads.sketch.setting import Setting, safe_rank
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.heads.sketch.tune import widest_shape
from rdk.kernels import ALL_UP_TO, reference
from rdk.kernels.context import MATCHES, Context, Matches
from rdk.output_layer import OutputLayer
from rdk.stats.reservoir import Reservoir

WEAK = ("eagle", "eagle3")  # at copying; the others are good at it
TEMPERATURE = 0.8  # of the sampled answers
SHARES = (0.03, 0.1, 0.2, 0.35)  # that the weak drafters have in the choice of the weights
WIDER = 1.5  # than a 95% interval: of 60 such, one or two would show a loss by chance
SOFT, PRIOR = 0.25, 0.002  # a soft maximum's temperature, and the pull of the weights towards 0
SEEN, CHECKED = (0, 256, 768, 2048, 3072), 2048  # states to fit a sketch on, and to measure it on
EACH, SAMPLED = 6, 48  # prompts from each category; how many of the shortest are also sampled
ADDED = ("summary", "lookup", "editing", "extraction", "maths")  # built-in categories to tune on
# Spec-Bench's categories that are reported together.
GROUPS = dict.fromkeys(["writing", "roleplay", "stem", "humanities"], "chat")
GROUPS |= dict.fromkeys(["math", "math_reasoning"], "maths")


@dataclass(frozen=True)
class Drafts:
    """The places in some answers at which a chain drafts, one for each depth."""

    answers: list[Answer]
    hidden: Tensor
    wanted: Tensor
    matches: Matches
    places: Tensor  # [n, 3]: the answer, the depth, and the token's place in the answer

    @staticmethod
    def of(answers: list[Answer], every_depth: bool) -> "Drafts":
        """Without `every_depth`, the tokens take the depths in turn."""
        answers, parts = [own for own in answers if not own.loops and len(own.tokens) > 1], []
        for index, own in enumerate(answers):
            places, depths = torch.arange(len(own.tokens)), torch.arange(len(own.states))[:, None]
            in_turn = (places - 1) % len(depths) == depths
            depth, at = ((places > depths) & (in_turn | every_depth)).nonzero().T
            text = Context.of(torch.cat([own.prompt, own.tokens])[None])
            text = replace(text, slots=torch.zeros_like(places), ends=len(own.prompt) + places)
            ids, evidence = reference.match(text, len(places))
            where = torch.stack([torch.full_like(at, index), depth, at], 1)
            parts.append((own.states[depth, at], own.tokens[at], ids[at], evidence[at], where))
        hidden, wanted, ids, evidence, where = map(torch.cat, zip(*parts, strict=True))
        return Drafts(answers, hidden, wanted, Matches(ids, evidence), where)

    def scored(self, output: OutputLayer) -> Scored:
        """By the exact head. The lessons are as a server has them: only the target's token."""
        best = [output.logits(part).topk(COLUMNS) for part in self.hidden.split(256)]
        logits, rows = map(torch.cat, zip(*best, strict=True))
        ids = self.wanted[:, None]
        columns = {"key": ids, "ids": ids, "probs": torch.ones(ids.shape)}
        columns |= {"matches": self.matches.ids, "evidence": self.matches.evidence}
        lessons = Reservoir(len(ids), columns)
        return Scored(lessons, logits, output.tokens[rows], output.foreign.float(), 0)

    def by_answer(self, values: Tensor) -> Tensor:
        return self.places[:, 0].bincount(values.double(), len(self.answers))

    def cycles(self, hits: Tensor) -> Tensor:
        """That each answer takes after its first token. It needs every depth."""
        right, counts = set(map(tuple, self.places[hits].tolist())), []
        for index, own in enumerate(self.answers):
            count, place, deepest = 0, 1, len(own.states) - 1
            while place < len(own.tokens):
                step = 0
                while step < STEPS and (index, min(step, deepest), place + step) in right:
                    step += 1
                count, place = count + 1, place + step + 1
            counts.append(count)
        return torch.tensor(counts, dtype=torch.float64)

    @cached_property
    def categories(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, own in enumerate(self.answers):
            found.setdefault(GROUPS.get(own.category, own.category), []).append(index)
        return found

    def change(self, new: Tensor, old: Tensor, per: Tensor, category: str = "") -> list[float]:
        """100 (new - old) / per, of sums by answer, and its paired 95% interval."""
        chosen = self.categories[category] if category else range(len(self.answers))
        totals = Bootstrap(chosen).totals({"more": (new - old).numpy(), "per": per.numpy()})
        found = estimate(100 * ratio(totals["more"], totals["per"]))
        return [found.value, found.low, found.high]

    def gain(self, new: Tensor, old: Tensor, category: str = "") -> list[float]:
        """In agreement, from one head's hits to another's."""
        after, before, states = map(self.by_answer, (new, old, torch.ones_like(old)))
        return self.change(after, before, states, category)

    def longer(self, new: Tensor, old: Tensor) -> list[float]:
        """The same in accept length."""
        after = self.cycles(new)
        return self.change(self.cycles(old), after, after)

    def accept_length(self, hits: Tensor) -> float:
        return sum(len(own.tokens) - 1 for own in self.answers) / float(self.cycles(hits).sum())


class Case(NamedTuple):
    drafter: str
    restored: bool
    temperature: float


Cases = dict[Case, tuple[Drafts, Scored]]


def cases_of(
    answers: dict[float, dict[str, list[Answer]]],
    outputs: dict[tuple[str, bool], OutputLayer],
    every_depth: bool,
) -> Cases:
    cases = {}
    for temperature, by_drafter in answers.items():
        drafts = {name: Drafts.of(own, every_depth) for name, own in by_drafter.items()}
        for (name, restored), output in outputs.items():
            cases[Case(name, restored, temperature)] = drafts[name], drafts[name].scored(output)
    return cases


def with_restored(outputs: dict[str, OutputLayer]) -> dict[tuple[str, bool], OutputLayer]:
    """Each layer as it is, and where it lacks rows, with the unfitted bridge as well."""
    layers = {(name, False): output for name, output in outputs.items()}
    for name, output in outputs.items():
        if (target := output.target) is not None:
            bridge = Regression(output, target).bridge()
            layers[name, True] = RestoredLayer.joining(output, target, bridge, 0)
    return layers


def hits_of(scored: Scored, numbers: Numbers) -> Tensor:
    return scored.drafts(numbers) == scored.lessons["ids"][:, 0]


def smooth_gain(scored: Scored) -> Callable[[Tensor], Tensor]:
    """What some weights add to agreement, with a soft maximum in place of the top token."""
    matches = Matches(scored.lessons["matches"], scored.lessons["evidence"])

    def mixed(weights: Tensor) -> tuple[Tensor, Tensor]:
        numbers = torch.cat([torch.ones(1), weights])
        return reference.mix(scored.logits, scored.ids, matches, scored.foreign, numbers)

    # The bonus is linear in the weights, and only the best of the other tokens can win.
    logits, ids = mixed(torch.zeros(7))
    matched = torch.arange(COLUMNS, COLUMNS + MATCHES).expand(len(ids), -1)
    rivals = torch.cat([logits[:, :COLUMNS].argmax(1, keepdim=True), matched], 1)
    right = (ids.gather(1, rivals) == scored.lessons["ids"]) & (matches.ids[:, :1] >= 0)
    slopes = torch.stack([(mixed(unit)[0] - logits).gather(1, rivals) for unit in torch.eye(7)], 2)
    logits, slopes = logits.gather(1, rivals), slopes.nan_to_num()

    def chance(weights: Tensor) -> Tensor:
        return (((logits + slopes @ weights) / SOFT).softmax(1) * right).sum(1).mean()

    return lambda weights: chance(weights) - chance(torch.zeros(7))


@torch.enable_grad()
def best_weights(gains: list[Callable[[Tensor], Tensor]], parts: Tensor) -> list[float]:
    """For the greatest weighted sum of the gains. A weak prior holds them near 0."""
    weights = torch.zeros(7, requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        points = 100 * parts @ torch.stack([gain(weights) for gain in gains])
        total = PRIOR * weights.square().sum() - points
        total.backward()
        return total.detach()

    optimiser.step(loss)
    return [round(weight, 2) for weight in weights.tolist()]


def candidates(tuning: Cases) -> list[dict[str, Any]]:
    """Weights from the cautious to the bold. Safe ones lose a good drafter nothing on the whole,
    and in no category more than chance explains."""
    smooth, rows = {case: smooth_gain(scored) for case, (_, scored) in tuning.items()}, []
    for share in SHARES:
        parts = [share if case.drafter in WEAK else 1 - share for case in smooth]
        weights = best_weights(list(smooth.values()), torch.tensor(parts) / sum(parts))
        good: list[float] = []
        weak: list[float] = []
        highs: list[float] = []
        for case, (drafts, scored) in tuning.items():
            both = hits_of(scored, Numbers(weights=weights)), hits_of(scored, Numbers())
            (weak if case.drafter in WEAK else good).append(drafts.gain(*both)[0])
            if case.drafter not in WEAK:
                found = (drafts.gain(*both, category) for category in drafts.categories)
                highs += [value + WIDER * (high - value) for value, _, high in found]
        gains = {"least_good_gain": min(good), "mean_weak_gain": sum(weak) / len(weak)}
        rows.append({"share": share, "weights": weights, "safe": min(good + highs) >= 0} | gains)
    return rows


def boosted(tuning: Cases, reported: Cases, start: Numbers) -> dict[str, list[dict[str, Any]]]:
    """What the context adds to each head, and what restored rows add to that. The fitted numbers
    are those of a server that has refitted on the tuning prompts."""
    hits: dict[Case, dict[str, Tensor]] = {}
    context, restored = [], []
    for case, (drafts, scored) in reported.items():
        numbers = {"none": Numbers(), "start": start, "fitted": tuning[case][1].fit(1, True)}
        hits[case] = own = {name: hits_of(scored, x) for name, x in numbers.items()}
        both = own["start"], own["none"]
        figures = {
            "answers": len(drafts.answers),
            "states": len(drafts.wanted),
            "agreement": {name: 100 * float(x.float().mean()) for name, x in own.items()},
            "accept_length": {name: drafts.accept_length(x) for name, x in own.items()},
            "start_gain": drafts.gain(*both),
            "by_category": {name: drafts.gain(*both, name) for name in drafts.categories},
        }
        context.append(case._asdict() | figures)
        for name in ("start", "fitted") if case.restored else ():
            both = own[name], hits[case._replace(restored=False)][name]
            gains = {"agreement": drafts.gain(*both), "accept_length": drafts.longer(*both)}
            restored.append(case._asdict() | {"numbers": name} | gains)
    return {"context": context, "restored_gain": restored}


def sketched(output: OutputLayer, seen: Drafts, drafts: Drafts) -> list[dict[str, Any]]:
    """Sketches that have seen no states, or those of the first few answers, against the exact head.
    With more than `ALL_UP_TO` rows at a time, they skip candidates."""
    generator = torch.Generator().manual_seed(0)
    some = torch.randperm(len(drafts.wanted), generator=generator)[:CHECKED]
    hidden, wanted = drafts.hidden[some], drafts.wanted[some]
    exact, rows = output.tokens[top_rows(torch.cat([*output.chunks()]), hidden)], []
    for rank, count in [(output.dim, 0), *((safe_rank(output.dim), count) for count in SEEN)]:
        states, tokens = (seen.hidden[:count], seen.wanted[:count]) if count else (None, None)
        fitted = quick_fit(output, states, tokens, Setting(rank, *widest_shape(output)))
        head = SketchHead(output, fitted)
        for size in (256,) if count else (ALL_UP_TO, 256):
            found = torch.cat([head.argmax(part) for part in hidden.split(size)])
            gain = agreement(found, wanted) - agreement(exact, wanted)
            figures = {"same_as_exact": agreement(found, exact), "gain": gain}
            rows.append({"rank": rank, "seen": count, "rows": size} | figures)
    return rows


@torch.no_grad()
def main(drafters: Path, spec_bench: Path) -> None:
    """`drafters` is the folder with `eagle` and `eagle3-12288`."""
    models, read = Models(drafters), FileReader().read
    outputs = with_restored(models.outputs())
    ours = [*read(TUNING), *(own for own in builtin_prompts() if own.category in ADDED)]
    answers = {t: models.answers("tuning", ours, t) for t in (0, TEMPERATURE)}
    tuning = cases_of(answers, outputs, every_depth=False)
    tried = candidates(tuning)
    best = max((row for row in tried if row["safe"]), key=lambda row: row["mean_weak_gain"])
    print(*tried, sep="\n")

    theirs = [*read(stratified(spec_bench, EACH))]
    short = sorted(theirs, key=lambda own: len(str(own.content)))[:SAMPLED]
    asked = {0: theirs, TEMPERATURE: short}
    answers = {t: models.answers("spec_bench", own, t) for t, own in asked.items()}
    reported = cases_of(answers, outputs, every_depth=True)
    results = boosted(tuning, reported, Numbers(weights=best["weights"]))
    results["sketch"] = [
        case._asdict() | row
        for case, (drafts, _) in reported.items()
        if not case.temperature
        for row in sketched(outputs[case.drafter, case.restored], tuning[case][0], drafts)
    ]
    record("first_head", weights="real", starting_weights=best, tried=tried, **results)


if __name__ == "__main__":
    typer.run(main)
