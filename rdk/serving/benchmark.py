"""Throughput and accept length in a real engine."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rdk.corpus.encoder import Encoder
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

    def to_json(self) -> dict[str, Any]:
        return {"backend": "engine", **{k: v for k, v in asdict(self).items() if k != "answers"}}


def tokenizer_of(told: Told) -> Any:
    return ModelSource(str(told.tokenizer), told.trust_remote_code).tokenizer


class Bench:
    """One workload's requests, to be timed under any flags for the same model."""

    def __init__(self, launcher: Launcher, flags: Sequence[str], workload: Workload) -> None:
        tokenizer = tokenizer_of(launcher.read(naming_target(launcher, flags)))
        self._launcher, self._workload = launcher, workload
        self.requests, self.source = make_requests(workload, Encoder(tokenizer, len(tokenizer)))
        sampling = {"temperature": 0, "ignore_eos": not workload.disable_ignore_eos}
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
        count, cycles = len(job.answers), sum(answer.cycles for answer in job.answers)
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
            accept_length=(written - count) / cycles if cycles else None,  # prefill gives the first
            accept_histogram=job.histogram,
            prompts=self.source,
            server_args=list(flags),
            environment=job.environment,
            answers=job.answers,
            token_ms=_token_ms(job.answers),
        )


def _token_ms(answers: Sequence[Answer]) -> float | None:
    tokens = sum(len(answer.tokens) - 1 for answer in answers if answer.seconds)
    return 1000 * sum(answer.seconds or 0 for answer in answers) / tokens if tokens else None
