"""`auto` in real SGLang, for a greedy chain of 3: how fast it learns, and how it meets new traffic.

It first answers prompts until it has written 5,000 tokens. Its learning is then stopped, and it is
compared with a built bundle on the other prompts. A third engine gets English prose, and then
other languages and code.
"""

import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import rdk
from experiments.common import record
from rdk.corpus.builtin import unseen_prompts
from rdk.corpus.file_reader import FileReader
from rdk.models.causal import CausalLM
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.serving.hooks import around
from rdk.serving.learner import Learner

TOKENS, AT_ONCE = 5000, 8
Ids = list[int]


def scheduler(*args: Any, **kwargs: Any) -> None:
    """It begins no refit once the file $RDK_STOP exists."""
    from sglang.srt.managers.scheduler import run_scheduler_process

    stop = Path(os.environ["RDK_STOP"])
    around(Learner, "start", lambda original, learner: stop.exists() or original(learner))
    run_scheduler_process(*args, **kwargs)


class Server:
    def __init__(self, arguments: dict[str, Any], stop: Path) -> None:
        from sglang.srt.entrypoints.engine import Engine

        os.environ["RDK_STOP"] = str(stop)
        Engine.run_scheduler_process_func = staticmethod(scheduler)
        self.engine, self.texts = Engine(**arguments), list[tuple[Ids, Ids]]()

    def accept_length(self, prompts: list[Ids], tokens: int = 128) -> float:
        sampling = dict(temperature=0, max_new_tokens=tokens)
        outputs = self.engine.generate(input_ids=prompts, sampling_params=sampling)
        answers = [list(output["output_ids"]) for output in outputs]
        self.texts += zip(prompts, answers, strict=True)
        cycles: int = sum(output["meta_info"].get("spec_verify_ct") or 0 for output in outputs)
        return sum(len(answer) - 1 for answer in answers) / cycles

    def status(self) -> dict[str, Any]:
        said: dict[str, Any] = self.engine.get_server_info()["internal_states"][0]["rdk"]
        return {key: said[key] for key in ("agreement", "refits")}


def learn(arguments: dict[str, Any], stop: Path, first: list[Ids], rest: list[Ids]) -> Any:
    server = Server(arguments, stop)
    while (written := sum(len(answer) for _, answer in server.texts)) < TOKENS and first:
        server.accept_length(first[:4])
        first = first[4:]
    time.sleep(20)  # for a refit that is under way on a busy card
    stop.touch()
    row = {"tokens": written, "accept_length": server.accept_length(rest)} | server.status()
    server.engine.shutdown()
    return row, server.texts[:64]


def turn(arguments: dict[str, Any], stop: Path, phases: dict[str, list[Ids]]) -> Any:
    server, rows = Server(arguments, stop), []
    for traffic, prompts in phases.items():
        for start in range(0, len(prompts), AT_ONCE):
            length = server.accept_length(prompts[start : start + AT_ONCE], 256)
            rows.append({"traffic": traffic, "accept_length": length} | server.status())
    server.engine.shutdown()
    return rows, server.texts


@torch.no_grad()
def widest_gap(target: CausalLM, texts: list[tuple[Ids, Ids]]) -> float:
    """How far any written token's float32 logit lies below the target's best. Rounding has some."""
    gaps = []
    for prompt, answer in texts:
        ids = torch.tensor([prompt + answer], device=target.device)
        logits = target.logits(target.forward(ids, use_cache=False).hidden[0, len(prompt) - 1 : -1])
        gaps.append((logits.amax(1) - logits.gather(1, ids[0, len(prompt) :, None])[:, 0]).max())
    return float(max(gaps))


def main(
    name: str,
    bundle: Path,
    prompts: Path,
    engine: Annotated[str, typer.Option(help="More Engine arguments, as JSON.")] = "{}",
) -> None:
    models = rdk.open_bundle(bundle).about.models
    source = ModelSource(models.target)
    asked = [source.encoder.prompt(document) for document in FileReader().read(prompts)]
    random.Random(0).shuffle(asked)
    groups = {"English": ("chat", "specialist"), "languages and code": ("languages", "code")}
    phases = {
        traffic: [source.encoder.prompt(d) for d in unseen_prompts() if d.category in categories]
        for traffic, categories in groups.items()
    }
    random.Random(0).shuffle(phases["languages and code"])
    auto = dict(
        model_path=models.target,
        speculative_algorithm=models.algorithm,
        speculative_draft_model_path=models.draft,
        speculative_num_steps=3,
        speculative_eagle_topk=1,
        speculative_num_draft_tokens=4,
        speculative_rdk_head="auto",
        dtype="float16",  # in which the two engines' answers seldom part
    ) | json.loads(engine)
    built, first, rest = auto | {"speculative_rdk_head": str(bundle)}, asked[:80], asked[80:]
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(3, spawn) as pool:
        jobs = [
            pool.submit(learn, auto, Path(folder, "a"), first, rest),
            pool.submit(learn, built, Path(folder, "b"), [], rest),
            pool.submit(turn, auto, Path(folder, "c"), phases),
        ]
        (ours, texts), (theirs, _), (timeline, more) = (job.result() for job in jobs)
    gap = widest_gap(CausalLM(source, LoadOptions.choose(None, "float32")), texts + more)
    results = [{"head": "auto"} | ours, {"head": "bundle"} | theirs]
    print(*results, *timeline, gap, sep="\n")
    figures = dict(prompts=len(rest), widest_gap=gap, results=results, timeline=timeline)
    record(f"auto_acceptance_{name}", weights="real", **figures)


if __name__ == "__main__":
    typer.run(main)
