"""Throughput and accept length in a real engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rdk.corpus.encoder import Encoder
from rdk.errors import RdkError
from rdk.evaluate.loops import Loops
from rdk.models.source import ModelSource
from rdk.serving.engine import Answer, Batch, Launcher, Told
from rdk.serving.flags import naming_target
from rdk.serving.process import Job, run_job
from rdk.serving.workload import Workload, make_requests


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
    token_ms: float | None = None  # what a request waits for each token after its first
    label: str | None = None  # in an ablation, its row's
    repeat: int | None = None  # and which of that row's runs it is, from 1
    loop_share: float = 0  # percent of the answers' tokens
    accept_length_without_loops: float | None = None  # of the answers that have none

    def to_json(self) -> dict[str, Any]:
        return {"backend": "engine", **{k: v for k, v in asdict(self).items() if k != "answers"}}


def tokenizer_of(told: Told) -> Any:
    return ModelSource(str(told.tokenizer), told.trust_remote_code).tokenizer


def _context_of(told: Told) -> float:
    try:
        return ModelSource(str(told.model), told.trust_remote_code).context
    except RdkError:  # an engine also reads checkpoints that have no config.json
        return math.inf


class Bench:
    """One workload's requests, to be timed under any flags for the same model."""

    def __init__(self, launcher: Launcher, flags: Sequence[str], workload: Workload) -> None:
        tokenizer = tokenizer_of(told := launcher.read(naming_target(launcher, flags)))
        context = launcher.context_length(flags) or _context_of(told)
        self._launcher, self._workload = launcher, workload
        encoder = Encoder(tokenizer, len(tokenizer))
        self.requests, self.source = make_requests(workload, encoder, context)
        sampling = {"temperature": 0, "ignore_eos": workload.ignores_eos}
        self.timed: Batch = [
            (r.ids, sampling | {"max_new_tokens": r.new_tokens, **workload.extra_request_body})
            for r in self.requests
        ]
        # Backwards, so that the prefix cache gives the timed requests no head start. They end one
        # by one, as engines compile kernels for a shrinking batch, and the first row would pay.
        self.warmup: Batch = [
            (ids[::-1], {**own, "max_new_tokens": min(8 + 4 * i, self.requests[i].new_tokens)})
            for i, (ids, own) in enumerate(self.timed[:16])
        ]

    def run(self, flags: Sequence[str], on_log: Callable[[str], None]) -> Benchmark:
        batches = [self.timed] if self._workload.skip_warmup else [self.warmup, self.timed]
        return self.result(run_job(self._launcher, flags, batches, on_log), flags)

    def result(self, job: Job, flags: Sequence[str]) -> Benchmark:
        count, loops = len(job.answers), Loops.of([answer.tokens for answer in job.answers])
        straight = [answer for i, answer in enumerate(job.answers) if i not in loops.prompts]
        read = sum(len(ids) for ids, _ in self.timed)
        written = sum(len(answer.tokens) for answer in job.answers)
        return Benchmark(
            successful_requests=count,
            total_latency=job.seconds,
            total_input_tokens=read,
            total_output_tokens=written,
            request_throughput=count / job.seconds,
            input_throughput=read / job.seconds,
            output_throughput=written / job.seconds,
            total_throughput=(read + written) / job.seconds,
            accept_length=_accept_length(job.answers),
            accept_histogram=job.histogram,
            prompts=self.source,
            server_args=list(flags),
            environment=job.environment,
            answers=job.answers,
            token_ms=_token_ms(job.answers),
            loop_share=loops.share,
            accept_length_without_loops=_accept_length(straight),
        )


def _accept_length(answers: Sequence[Answer]) -> float | None:
    """Prefill gives each answer's first token."""
    cycles = sum(answer.cycles for answer in answers)
    return sum(len(answer.tokens) - 1 for answer in answers) / cycles if cycles else None


def _token_ms(answers: Sequence[Answer]) -> float | None:
    tokens = sum(len(answer.tokens) - 1 for answer in answers if answer.seconds)
    return 1000 * sum(answer.seconds or 0 for answer in answers) / tokens if tokens else None
