"""`rdk bench`: one benchmark, or with --ablate one for each of a bundle's heads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from rdk.drafters.kinds import KINDS
from rdk.errors import RdkError
from rdk.evaluate.intervals import Sums
from rdk.evaluate.results import Comparison, Row, fill_figures
from rdk.evaluate.sweep import coverage_curves
from rdk.files import StrPath
from rdk.serving.benchmark import Bench, Benchmark
from rdk.serving.engine import Options, launcher_of
from rdk.serving.workload import Workload
from rdk.store.bundle import MAPS, PROBS, Bundle, open_bundle
from rdk.store.contents import statistics_of


def bench(
    server_args: Sequence[str],
    workload: Workload | None = None,
    *,
    engine: str = "sglang",
    on_log: Callable[[str], None] = lambda line: None,
) -> Benchmark:
    """Start the engine with these command-line flags, and time it on the workload."""
    return Bench(launcher_of(engine), server_args, workload or Workload()).run(server_args, on_log)


def ablate(
    bundle: StrPath,
    server_args: Sequence[str] = (),
    workload: Workload | None = None,
    *,
    engine: str = "sglang",
    on_log: Callable[[str], None] = lambda line: None,
    on_result: Callable[[Benchmark], None] = lambda result: None,
) -> Comparison:
    """No map, each map alone and with probabilities, and each fitted head. A failure keeps its row.

    The models and the draft's shape are the bundle's, unless `server_args` names them.
    """
    opened, launcher = open_bundle(bundle), launcher_of(engine)
    if clash := launcher.read(server_args).head_flag:
        raise RdkError(f"--ablate chooses each run's head itself: leave out {clash}")
    flags = [*launcher.model_flags(opened.about.models, opened.about.serving), *server_args]
    if (told := launcher.read(flags)).kind is None:
        raise RdkError(f"{opened.path} names no drafter: give {launcher.NAME}'s flags for one")
    bench, statistics = Bench(launcher, flags, workload or Workload()), statistics_of(opened)
    runs = _runs(opened, takes_maps=not (told.kind in KINDS and KINDS[told.kind].own_rows))
    rows, sums, results = [row for row, _ in runs], list[Sums](), []
    for row, options in runs:
        on_log(f"RDK: running {row.label}")
        try:
            for file in filter(None, (options.token_map, options.probs)):
                opened.file(Path(file).name)  # a stock engine would take a damaged one
            results.append(result := bench.run(flags + launcher.head_flags(options, flags), on_log))
        except RdkError as error:
            row.error = str(error)
            sums.append({})
            continue
        on_result(result)
        row.output_throughput, row.histogram = result.output_throughput, result.accept_histogram
        counts = np.array([(len(a.tokens) - 1, a.cycles) for a in result.answers], float)
        sums.append({"committed": counts[:, 0], "cycles": counts[:, 1]})

    fill_figures(rows, sums, [request.category for request in bench.requests], "accept_length")
    settings = {"target": told.model, "prompts": len(bench.requests), "source": bench.source}
    comparison = Comparison(rows, "accept_length", settings | {"flags": " ".join(flags)})
    comparison.warnings = [f"{row.label} failed: {row.error}" for row in rows if row.error]
    comparison.warnings += [
        f"{row.label} had hardly a draft accepted: stock engines misread a map on a quantised head"
        for row in rows
        if row.head == "pruned" and _accepted(row) < 0.05 * _accepted(rows[0]) and not row.error
    ]
    if results:
        comparison.settings |= results[0].environment
        tokens = torch.tensor([token for answer in results[0].answers for token in answer.tokens])
        comparison.coverage = coverage_curves(statistics, tokens)
        fastest = max(rows, key=lambda row: row.output_throughput or 0)
        comparison.recommended = None if fastest is rows[0] else fastest.label
        comparison.advice = f"Highest throughput, in one run of each: {fastest.label}."
    return comparison


def _accepted(row: Row) -> float:
    return row.figures["accept_length"].value - 1 if "accept_length" in row.figures else 0


def _runs(bundle: Bundle, takes_maps: bool) -> list[tuple[Row, Options]]:
    """Those that the bundle has the files for."""
    about, probs = bundle.about, str(bundle.path / PROBS)
    cost = {name: own.bytes for name, own in about.results.heads.items()} if about.results else {}
    whole, size = about.vocabulary.size, about.settings.size
    kept = [by for by in ("freq", "var") if takes_maps and MAPS[by] in about.files]
    maps = {by: Options(token_map=str(bundle.path / MAPS[by])) for by in kept}
    runs = [(Row("full", None, whole, cost.get("full")), Options())]
    runs += [(Row("pruned", by, size, cost.get(by)), maps[by]) for by in kept]
    for by in kept if PROBS in about.files else ():
        runs.append((Row("prior", by, size, cost.get("full")), replace(maps[by], probs=probs)))
    if about.sketch:
        sketch = Options(str(bundle.path), "sketch")
        runs.append((Row("sketch", None, whole, cost.get("sketch")), sketch))
    if boost := about.boost:
        boosted = Options(str(bundle.path), "boosted")
        runs.append((Row("boosted", None, whole, boost.variants[boost.kept].bytes), boosted))
    return runs
