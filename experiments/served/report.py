"""The figures of `speed`'s runs: each `auto` server over the stock ones with its drafter.

An interval holds 95% of the resamplings of a server's rounds. It leaves out the spread between two
starts of one engine.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import typer

from experiments.common import record
from experiments.served.server import Setup
from experiments.served.speed import CLIENTS, HEAT, Row

YOUNG = 125  # seconds of a server's own: its first two minutes, and the round that ends them
CYCLES = 44  # about those of an answer of 128 tokens
_RESAMPLES = 2000

Figure = Callable[[Sequence[Row]], float]


def _gaps(rows: Sequence[Row]) -> Any:
    return np.concatenate([row["gaps"] for row in rows])


def cycle(rows: Sequence[Row]) -> float:
    return float(1000 * _gaps(rows).mean())


def slow_gap(rows: Sequence[Row]) -> float:
    return float(1000 * np.percentile(_gaps(rows), 99))


def waves_a_second(rows: Sequence[Row]) -> float:
    """With their prefill, if each took as many cycles: the speed when acceptance gains nothing."""
    return float(1 / (np.mean([row["lead"] for row in rows]) + CYCLES * _gaps(rows).mean()))


def speed(rows: Sequence[Row]) -> float:
    return float(sum(row["tokens"] for row in rows) / sum(row["seconds"] for row in rows))


def accept_length(rows: Sequence[Row]) -> float:
    written = sum(row["tokens"] - len(row["digests"]) for row in rows)  # prefill gives the first
    return float(written / sum(row["cycles"] for row in rows))


def first_token(rows: Sequence[Row]) -> float:
    return float(1000 * np.median([row["seconds"] for row in rows]))


def ratio(figure: Figure, ours: list[Row], theirs: list[Row], paired: bool) -> Row:
    """`paired` figures depend on the prompts, and so take only the rounds that both had."""
    draw = np.random.default_rng(0)
    rounds = [sorted({row["round"] for row in rows}) for rows in (ours, theirs)]
    rounds = [sorted({*rounds[0]} & {*rounds[1]})] * 2 if paired else rounds

    def of(rows: list[Row], numbers: Any) -> float:
        return figure([row for number in numbers for row in rows if row["round"] == number])

    def resampled() -> float:
        first, second = (draw.choice(own, len(own)) for own in rounds)
        return of(ours, first) / of(theirs, first if paired else second)

    auto, stock = of(ours, rounds[0]), of(theirs, rounds[1])
    interval = np.percentile([resampled() for _ in range(_RESAMPLES)], [2.5, 97.5]).tolist()
    counts = [len(own) for own in rounds]
    return dict(auto=auto, stock=stock, ratio=auto / stock, interval=interval, rounds=counts)


class Pair:
    """An `auto` server, and the stock one with its drafter and steps."""

    def __init__(self, rows: list[Row], auto: Setup) -> None:
        self._rows, self._auto = [row for row in rows if row.get("round") != 0], auto
        self._stock = auto._replace(head="stock")

    def figures(self) -> Iterator[Row]:
        for clients, heat in product(CLIENTS, (0, HEAT)):
            case = dict(clients=clients, heat=heat)
            yield from (case | row for row in [*self._waves(case), *self._traffic(case)])
        for length in sorted({row["length"] for row in self._of(self._auto, load="first token")}):
            times = ratio(first_token, *self._both(load="first token", length=length), False)
            yield dict(figure="first token, ms", length=length) | times
        for ours, theirs in zip(*self._both(load="memory"), strict=False):
            host = max(row.get("refit_bytes", 0) for row in self._of(self._auto))
            gpu = ours["bytes"] - theirs["bytes"]
            yield dict(figure="more memory, MB", gpu=gpu / 1e6, host=host / 1e6)

    def _waves(self, case: Row) -> Iterator[Row]:
        ours, theirs = self._both(load="wave", **case)
        young = [row for row in ours if row["age"] <= YOUNG]
        busy = [row for row in ours if row["refit_seconds"] > 1]
        for name, figure, own in [
            ("cycle, ms", cycle, ours),
            ("speed at equal acceptance", waves_a_second, young),
            ("99th percentile of a gap while refitting, ms", slow_gap, busy),
        ]:
            if own and theirs:
                yield dict(figure=name) | ratio(figure, own, theirs, False)

    def _traffic(self, case: Row) -> Iterator[Row]:
        ours, theirs = self._both(load="traffic", **case)
        if not (ours and theirs):
            return
        for setup in _setups(self._rows):
            rival = self._of(setup, load="traffic", **case)
            if rival and setup == self._stock._replace(steps=setup.steps):
                speeds = ratio(speed, ours, rival, True)
                yield dict(figure="tokens a second", stock_steps=setup.steps) | speeds
        yield dict(figure="accept length") | ratio(accept_length, ours, theirs, True)
        stocks = {row["round"]: row["digests"] for row in theirs}
        both = (zip(row["digests"], stocks.get(row["round"], []), strict=False) for row in ours)
        equal = [one == other for answers in both for one, other in answers]
        yield dict(figure="equal answers", equal=sum(equal), answers=len(equal))

    def _both(self, **case: Any) -> tuple[list[Row], list[Row]]:
        return self._of(self._auto, **case), self._of(self._stock, **case)

    def _of(self, setup: Setup, **case: Any) -> list[Row]:
        case["server"] = str(setup)
        return [row for row in self._rows if case.items() <= row.items()]


def _setups(rows: list[Row]) -> list[Setup]:
    return [Setup.parse(name) for name in dict.fromkeys(row["server"] for row in rows)]


def main(device: str, runs: list[Path]) -> None:
    results, by_engine = [], dict[str, Row]()
    for part in (json.loads(path.read_text()) for path in runs):
        by_engine.setdefault(part["engine"], part | {"rows": []})["rows"] += part["rows"]
    for run in by_engine.values():
        for auto in (setup for setup in _setups(run["rows"]) if setup.head == "auto"):
            age = max(row.get("age", 0) for row in run["rows"] if row["server"] == str(auto))
            about = dict(engine=run["engine"], drafter=auto.drafter, steps=auto.steps)
            results.append(about | dict(figure="run", seconds=age, versions=run["versions"]))
            results += [about | row for row in Pair(run["rows"], auto).figures()]
    for row in results:
        print(
            *(
                f"{x:.3f}" if isinstance(x, float) else np.round(x, 3) if isinstance(x, list) else x
                for x in row.values()
            )
        )
    record("served_speed", machine={"device": device}, weights="real, widened", results=results)


if __name__ == "__main__":
    typer.run(main)
