"""vLLM's offline engine, as `serving.process.run_job` starts it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from rdk.errors import RdkError
from rdk.serving.engine import Answer, Batch, Options
from rdk.serving.process import Generate, do_job
from rdk.vllm.launcher import head_flags, joined
from rdk.vllm.options import options_in


@contextmanager
def _started(flags: list[str]) -> Iterator[tuple[Generate, dict[str, str]]]:
    if find_spec("vllm") is None:
        raise RdkError("vLLM is not installed: install RDK with its `vllm` extra")
    from vllm import LLM, EngineArgs, SamplingParams
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def sampling(max_new_tokens: int, **others: Any) -> Any:
        return SamplingParams(max_tokens=max_new_tokens, **others)

    def generate(batch: Batch) -> tuple[list[Answer], dict[int, int]]:
        prompts = [{"prompt_token_ids": ids} for ids, _ in batch]
        answers, histogram = [], Counter[int]()
        for result in llm.generate(prompts, [sampling(**own) for _, own in batch], use_tqdm=False):
            output = result.outputs[0]
            cycles = getattr(output.spec_decode_metrics, "histogram", [])  # by accepted drafts
            times = result.metrics  # None with --disable-log-stats
            seconds = times.last_token_ts - times.first_token_ts if times else None
            answers.append(Answer(list(output.token_ids), sum(cycles), seconds))
            histogram.update(dict(enumerate(cycles, 1)))
        return answers, dict(sorted(histogram.items()))

    parser = make_arg_parser(FlexibleArgumentParser(prog="vllm"))  # all flags of `vllm serve`
    # An empty entry of ours lets a published draft load with vLLM's own head too.
    parsed = parser.parse_args(joined([*head_flags(Options(), flags), *flags]))
    if parsed.model_tag not in (None, parsed.model):
        raise RdkError(f"unrecognized arguments: {parsed.model_tag}")
    if parsed.speculative_config:
        parsed.per_request_spec_decode_metrics = "summary"
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(parsed))
    versions = {package: version(package) for package in ("vllm", "torch", "rdk-draft")}
    device = "cpu" if current_platform.is_cpu() else current_platform.get_device_name()
    yield generate, {"device": device, **versions}
    if (options := options_in(parsed.additional_config)) and options.record:
        llm.collective_rpc("rdk_flush")


if __name__ == "__main__":
    do_job(_started)
