"""`rdk bench`: one benchmark, in a fresh process."""

from collections.abc import Callable, Sequence

from rdk.serving.benchmark import Bench, Benchmark
from rdk.serving.engine import launcher_of
from rdk.serving.workload import Workload


def bench(
    server_args: Sequence[str],
    workload: Workload | None = None,
    *,
    on_log: Callable[[str], None] = lambda line: None,
) -> Benchmark:
    """Start SGLang with these command-line flags, and time it on the workload."""
    return Bench(launcher_of(), server_args, workload or Workload()).run(server_args, on_log)
