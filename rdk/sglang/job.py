"""SGLang's offline engine, as `serving.process.run_job` starts it."""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec

from rdk.errors import RdkError
from rdk.serving.engine import Answer, Batch
from rdk.serving.process import Generate, do_job
from rdk.sglang.launcher import current_spelling
from rdk.sglang.plugin import settling_drafts


@contextmanager
def _started(flags: list[str]) -> Iterator[tuple[Generate, dict[str, str]]]:
    if find_spec("sglang") is None:
        raise RdkError("SGLang is not installed: install RDK with its `sglang` extra")
    import sglang
    import torch
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    def generate(batch: Batch) -> tuple[list[Answer], dict[int, int]]:
        ids, sampling = map(list, zip(*batch, strict=True))
        answers, histogram = [], Counter[int]()
        for output in engine.generate(input_ids=ids, sampling_params=sampling):
            info = output["meta_info"]
            tokens, rate = list(output["output_ids"]), info.get("decode_throughput")
            seconds = (len(tokens) - 1) / rate if rate else None
            answers.append(Answer(tokens, info.get("spec_verify_ct") or 0, seconds))
            histogram.update(dict(enumerate(info.get("spec_correct_drafts_histogram") or [], 1)))
        return answers, dict(sorted(histogram.items()))

    load_plugins()
    parser = argparse.ArgumentParser("sglang", usage=argparse.SUPPRESS)
    ServerArgs.add_cli_args(parser)
    arguments = parser.parse_args(current_spelling(flags))
    arguments.enable_metrics = True  # else it does not say when a request's first token came
    on_gpu = arguments.device in (None, "cuda") and torch.cuda.is_available()
    versions = {package: version(package) for package in ("sglang", "torch", "rdk-draft")}
    with sglang.Engine(server_args=settling_drafts(ServerArgs.from_cli_args(arguments))) as engine:
        device = torch.cuda.get_device_name() if on_gpu else arguments.device or "cpu"
        yield generate, {"device": device, **versions}


if __name__ == "__main__":
    do_job(_started)
