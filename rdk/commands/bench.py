"""`rdk bench`: one benchmark, or with --ablate several for each of the heads to compare."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from rdk.arguments import within
from rdk.commands.call import spelt_call
from rdk.errors import RdkError
from rdk.evaluate.results import Comparison, Row
from rdk.evaluate.sweep import coverage_curves
from rdk.files import StrPath
from rdk.progress import Progress, silent
from rdk.serving.ablation import Entrant, entrants, entrants_for_auto, is_auto
from rdk.serving.benchmark import Bench, Benchmark, tokenizer_of
from rdk.serving.engine import AUTO, Launcher, launcher_of
from rdk.serving.flags import naming_target
from rdk.serving.standings import Standings
from rdk.serving.workload import Workload
from rdk.store.bundle import Bundle, open_bundle
from rdk.store.contents import statistics_of
from rdk.store.recommendation import Recommendation


def bench(
    server_args: Sequence[str],
    workload: Workload | None = None,
    *,
    engine: str = "sglang",
    on_log: Callable[[str], None] = lambda line: None,
) -> Benchmark:
    """Start the engine with these command-line flags, and time it on the workload."""
    flags = naming_target(launcher := launcher_of(engine), server_args)
    return Bench(launcher, flags, workload or Workload()).run(flags, on_log)


def ablate(
    bundle: StrPath,
    server_args: Sequence[str] = (),
    workload: Workload | None = None,
    *,
    engine: str = "sglang",
    rows: Sequence[str] = (),
    repeats: int = 3,
    on_log: Callable[[str], None] = lambda line: None,
    on_result: Callable[[Benchmark], None] = lambda result: None,
    on_failure: Callable[[Row], None] = lambda row: None,
    progress: Progress = silent,
) -> Comparison:
    """Time the full head and the `rows`, each in `repeats` fresh engines. A failure keeps its row.

    A row is HEAD, HEAD:MAP, "auto", or "plain" for no speculation. The models and the draft's shape
    are the bundle's, unless `server_args` names them. With "auto" in the place of a bundle it
    must, and the rows are that head and "plain". `progress` gets a run's label as it starts.
    """
    shown = tuple(shlex.split(without_secrets(shlex.join(server_args))))
    call = spelt_call(ablate, locals() | {"server_args": shown})
    within(1, 1000, "--repeats", repeats)
    launcher, workload = launcher_of(engine), workload or Workload()
    opened = None if is_auto(bundle) else open_bundle(bundle)
    if clash := launcher.read(server_args).head_flag:
        raise RdkError(f"--ablate chooses each run's head itself: leave out {clash}")
    if opened is None:
        flags = server_args = naming_target(launcher, server_args)
    else:
        flags = _with_models(launcher, opened, server_args)
    if (told := launcher.read(flags)).kind is None:
        lacks = f"{opened.path} names no drafter" if opened else f"{AUTO} needs a drafter"
        raise RdkError(f"{lacks}: give {launcher.NAME}'s flags for one")
    names = [rows] if isinstance(rows, str) else rows
    if opened is None:
        field = entrants_for_auto(names, len(tokenizer_of(told)))
    else:
        field = entrants(opened, told.kind, names)
    bench = Bench(launcher, flags, workload)
    statistics = statistics_of(opened) if opened and opened.has_statistics else None

    def run(entrant: Entrant, repeat: int) -> Benchmark:
        on_log(f"RDK: running {entrant.row.label}")
        if opened:
            for name in entrant.files:
                opened.file(name)  # a stock engine would take a damaged one
        result = bench.run(entrant.flags(launcher, flags), on_log)
        on_result(result := replace(result, label=entrant.row.label, repeat=repeat))
        return result

    runs = _in_rounds(field, repeats, run, on_failure, progress)
    settings = {"target": told.model, "prompts": len(bench.requests), "source": bench.source}
    settings |= {
        "flags": without_secrets(shlex.join(flags)),
        "repeats": repeats,
        "batch": told.batch,
    }
    comparison = Comparison([row for row, _ in field], "accept_length", settings)
    comparison.bundle_hash, comparison.command = opened.digest if opened else None, call
    if runs:
        standings = Standings(comparison.results, runs, bench.requests)
        is_greedy = not workload.extra_request_body.get("temperature")
        standings.fill(is_greedy)
        comparison.loops = standings.loops
        environment, answers = standings.first.environment, standings.first.answers
        comparison.settings |= environment | {"reference": standings.reference}
        tokens = torch.tensor([token for answer in answers for token in answer.tokens])
        comparison.coverage = coverage_curves(statistics, tokens) if statistics else {}
        best, advice = standings.winner()
        batch = min(told.batch or len(answers), len(answers))
        where = f"In {launcher.NAME} on {environment['device']}, at batch {batch:,}"
        comparison.advice = (
            f"{where}{'' if told.batch else ' at most'}. {advice} {standings.outputs()}"
        )
        if chosen := next((entrant for entrant in field if entrant.row is best), None):
            gain, line = chosen.row.figures["speedup"], chosen.line(launcher, opened, server_args)
            comparison.recommended = chosen.row.label
            comparison.recommendation = Recommendation(
                chosen.row.label,
                gain.value,
                (gain.low, gain.high),
                environment["device"],
                batch,
                {engine: [without_secrets(line)]},
            )
    comparison.warnings = _warnings(comparison.results)
    return comparison


def _with_models(launcher: Launcher, bundle: Bundle, flags: Sequence[str]) -> list[str]:
    asks_trust = bundle.repo and bundle.about.serving.trust_remote_code
    if asks_trust and not launcher.read(flags).trust_remote_code:  # a stranger may ask
        raise RdkError(f"the models of {bundle.repo} run their own code: give --trust-remote-code")
    return [*launcher.model_flags(bundle.about.models, bundle.about.serving), *flags]


def _in_rounds(
    field: Sequence[Entrant],
    repeats: int,
    run: Callable[[Entrant, int], Benchmark],
    on_failure: Callable[[Row], None],
    progress: Progress,
) -> dict[str, list[Benchmark]]:
    """Every other round runs backwards, so that a machine that drifts favours no row."""
    queue = [(own, n + 1) for n in range(repeats) for own in field[:: -1 if n % 2 else 1]]
    runs: dict[str, list[Benchmark]] = {entrant.row.label: [] for entrant in field}
    done = 0
    while queue:
        progress(queue[0][0].row.label, done, done + len(queue))
        (entrant, repeat), *queue = queue
        done += 1
        try:
            runs[entrant.row.label].append(run(entrant, repeat))
        except RdkError as error:
            entrant.row.error = str(error)
            on_failure(entrant.row)
            queue = [turn for turn in queue if turn[0] is not entrant]
            del runs[entrant.row.label]
    return runs


def _warnings(rows: Sequence[Row]) -> list[str]:
    return [f"{row.label} failed: {row.error}" for row in rows if row.error] + [
        f"{row.label} had hardly a draft accepted: stock engines misread a map on a quantised head"
        for row in rows
        if row.head == "pruned" and _accepted(row) < 0.05 * _accepted(rows[0]) and not row.error
    ]


def _accepted(row: Row) -> float:
    return row.figures["accept_length"].value - 1 if "accept_length" in row.figures else 0


def without_secrets(line: str) -> str:
    """For a command line that goes into a report. vLLM takes several keys after one flag."""
    value = r"""(?:'[^']*'|"[^"]*"|[^\s'"])+"""
    flag = r"--[\w-]*(?:api.key|hf.token|password)"
    return re.sub(rf"({flag}[ =]){value}(?: (?!-){value})*", r"\1SECRET", line)
