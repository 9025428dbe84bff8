"""One benchmark, or the ablation of six, each in a fresh process."""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from rdk.benchmark.workload import Request, Workload, make_requests
from rdk.bundle import MAPS, PROBS, Bundle, open_bundle, vocabulary_of
from rdk.corpus.encoding import Encoder
from rdk.errors import RdkError
from rdk.evaluation.comparing import coverage_curves
from rdk.evaluation.results import Comparison, Row, fill_figures
from rdk.evaluation.scoring import Sums
from rdk.files import StrPath
from rdk.models.loading import load_tokenizer
from rdk.sglang.job import Batch, current_spelling, run_job
from rdk.sglang.launch import model_flags

_HEAD_FLAGS = ("--speculative-token-map", "--speculative-weaker-drafter-probs", "--speculative-rdk")


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    cycles: int  # 0 without speculation


@dataclass(frozen=True)
class Benchmark:
    """The first fields have the names that `bench_offline_throughput` gave them."""

    successful_requests: int
    total_latency: float
    total_input_tokens: int
    total_output_tokens: int
    request_throughput: float
    input_throughput: float
    output_throughput: float
    total_throughput: float
    accept_length: float | None  # tokens for each cycle, the target's own among them
    accept_histogram: dict[int, int]
    prompts: str
    server_args: list[str]
    environment: dict[str, str]
    answers: list[Answer] = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        return {"backend": "engine", **{k: v for k, v in asdict(self).items() if k != "answers"}}


def bench(
    server_args: Sequence[str],
    workload: Workload | None = None,
    *,
    on_log: Callable[[str], None] = lambda line: None,
) -> Benchmark:
    """Start SGLang with these command-line flags, and time it on the workload."""
    workload = workload or Workload()
    return _run(server_args, workload, *_requests(server_args, workload), on_log)


def ablate(
    bundle: StrPath,
    server_args: Sequence[str] = (),
    workload: Workload | None = None,
    *,
    on_log: Callable[[str], None] = lambda line: None,
    on_result: Callable[[Benchmark], None] = lambda result: None,
) -> Comparison:
    """No map, each map, each map with probabilities, and the sketch. A failed run keeps its row.

    The models and the draft's shape are the bundle's, unless `server_args` names them.
    """
    opened, workload = open_bundle(bundle), workload or Workload()
    if clash := next((word for word in server_args if word.startswith(_HEAD_FLAGS)), None):
        raise RdkError(f"--ablate chooses each run's head itself: leave out {clash}")
    flags = [*_usual_flags(opened, server_args), *server_args]
    requests, source = _requests(flags, workload)
    runs = _runs(opened, _known(flags))
    sums: list[Sums] = []
    results = []
    for row, head_flags in runs:
        on_log(f"RDK: running {row.label}")
        try:
            for name in opened.about.files:  # stock SGLang would take a damaged file
                if str(opened.path / name) in head_flags:
                    opened.file(name)
            result = _run([*flags, *head_flags], workload, requests, source, on_log)
        except RdkError as error:
            row.error = str(error)
            sums.append({})
            continue
        on_result(result)
        results.append(result)
        row.output_throughput, row.histogram = result.output_throughput, result.accept_histogram
        committed, cycles = np.array(
            [(len(a.tokens) - 1, a.cycles) for a in result.answers], float
        ).T
        sums.append({"committed": committed, "cycles": cycles})

    rows = [row for row, _ in runs]
    fill_figures(rows, sums, [request.category for request in requests], "accept_length")
    settings = {
        "target": _known(flags).model_path,
        "prompts": len(requests),
        "source": source,
        "flags": " ".join(flags),
    }
    comparison = Comparison(rows, "accept_length", settings)
    comparison.warnings = [f"{row.label} failed: {row.error}" for row in rows if row.error]
    comparison.warnings += [
        f"{row.label} had hardly a draft accepted: stock SGLang misreads a map on a quantised head"
        for row in rows
        if row.head == "pruned" and _accepted(row) < 0.05 * _accepted(rows[0]) and not row.error
    ]
    if results:
        comparison.settings |= results[0].environment
        tokens = torch.tensor([token for answer in results[0].answers for token in answer.tokens])
        comparison.coverage = coverage_curves(opened, tokens)
        fastest = max(rows, key=lambda row: row.output_throughput or 0)
        comparison.recommended = None if fastest is rows[0] else fastest.label
        comparison.advice = f"Highest throughput, in one run of each: {fastest.label}."
    return comparison


def _accepted(row: Row) -> float:
    return row.figures["accept_length"].value - 1 if "accept_length" in row.figures else 0


def _known(server_args: Sequence[str]) -> argparse.Namespace:
    """The few server flags that matter before SGLang starts."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flags in (
        ["--model-path", "--model"],
        ["--tokenizer-path"],
        ["--speculative-algorithm"],
        ["--tp-size"],
    ):
        parser.add_argument(*flags, nargs="?")
    parser.add_argument("--trust-remote-code", action="store_true")
    return parser.parse_known_args(current_spelling(server_args))[0]


def _usual_flags(bundle: Bundle, given: Sequence[str]) -> list[str]:
    if not (bundle.about.models.draft or _known(given).speculative_algorithm):
        raise RdkError(f"{bundle.path} names no drafter: give SGLang's --speculative flags for one")
    return model_flags(bundle.about)


def _runs(bundle: Bundle, server: argparse.Namespace) -> list[tuple[Row, list[str]]]:
    measured = (bundle.manifest["results"] or {}).get("heads", {})
    cost = {name: head["bytes"] for name, head in measured.items()}
    whole, size = vocabulary_of(bundle).size, bundle.manifest["settings"]["size"]
    # Stock SGLang mishandles a map for a standalone drafter, and under tensor parallelism.
    stock = server.speculative_algorithm in ("EAGLE", "NEXTN") and server.tp_size in (None, "1")
    pruned = [] if stock else ["--speculative-rdk-method", "pruned"]
    probs = ["--speculative-weaker-drafter-probs", str(bundle.path / PROBS)]
    files = bundle.about.files
    maps = {
        by: ["--speculative-token-map", str(bundle.path / MAPS[by])]
        for by in ("freq", "var")
        if MAPS[by] in files and server.speculative_algorithm != "EAGLE3"  # it has its own d2t
    }
    runs: list[tuple[Row, list[str]]] = [(Row("full", None, whole, cost.get("full")), [])]
    runs += [(Row("pruned", by, size, cost.get(by)), flags + pruned) for by, flags in maps.items()]
    if PROBS in files:
        runs += [
            (Row("prior", by, size, cost.get("full")), flags + probs) for by, flags in maps.items()
        ]
    if bundle.about.sketch:
        head = ["--speculative-rdk-head", str(bundle.path)]
        runs.append((Row("sketch", None, whole, cost.get("sketch")), head))
    return runs


def _requests(server_args: Sequence[str], workload: Workload) -> tuple[list[Request], str]:
    server = _known(server_args)
    if not server.model_path:
        raise RdkError("name the target with --model-path")
    tokenizer = load_tokenizer(server.tokenizer_path or server.model_path, server.trust_remote_code)
    return make_requests(workload, Encoder(tokenizer, len(tokenizer)))


def _run(
    server_args: Sequence[str],
    workload: Workload,
    requests: list[Request],
    source: str,
    on_log: Callable[[str], None],
) -> Benchmark:
    sampling = {"temperature": 0, "ignore_eos": not workload.disable_ignore_eos}
    timed: Batch = [
        (r.ids, sampling | {"max_new_tokens": r.new_tokens, **workload.extra_request_body})
        for r in requests
    ]
    # Backwards, so that the prefix cache gives the timed requests no head start.
    warmup: Batch = [(ids[::-1], {**own, "max_new_tokens": 16}) for ids, own in timed[:16]]
    job = run_job(server_args, [timed] if workload.skip_warmup else [warmup, timed], on_log)

    seconds, outputs = job["batches"][-1]["seconds"], job["batches"][-1]["outputs"]
    answers = [
        Answer(out["output_ids"], out["meta_info"].get("spec_verify_ct") or 0) for out in outputs
    ]
    histogram: Counter[int] = Counter()
    for output in outputs:
        histogram.update(
            dict(enumerate(output["meta_info"].get("spec_correct_drafts_histogram") or [], 1))
        )
    read, written = sum(len(r.ids) for r in requests), sum(len(a.tokens) for a in answers)
    cycles = sum(answer.cycles for answer in answers)
    return Benchmark(
        successful_requests=len(answers),
        total_latency=seconds,
        total_input_tokens=read,
        total_output_tokens=written,
        request_throughput=len(answers) / seconds,
        input_throughput=read / seconds,
        output_throughput=written / seconds,
        total_throughput=(read + written) / seconds,
        accept_length=(written - len(answers)) / cycles
        if cycles
        else None,  # prefill gives the first
        accept_histogram=dict(sorted(histogram.items())),
        prompts=source,
        server_args=list(server_args),
        environment=job["environment"],
        answers=answers,
    )
