"""Real SGLang, each engine in a process of its own: a scheduler's crash kills its parent."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

STANDINS = Path(__file__).parent / "standins"
TREE, CHAIN = "5/8/64", "3/1/4"

# What this machine needs, and nothing that a published model might: no dtype, no context length.
_COMMON = dict(grammar_backend="none", max_total_tokens=4096, host="127.0.0.1")
# On a GPU, SGLang keeps its default back ends, unless its kernel wheel is missing, as 1.0.1's is.
HAS_KERNELS = find_spec("sgl_kernel") is not None
_WITHOUT_KERNELS = dict(
    grammar_backend="none",
    attention_backend="triton",
    sampling_backend="pytorch",
    disable_flashinfer_autotune=True,
    disable_prefill_cuda_graph=True,
)
MACHINE = {
    "cpu": _COMMON
    | dict(
        device="cpu",
        prefill_attention_backend="intel_amx",
        decode_attention_backend="intel_amx",
        speculative_draft_attention_backend="intel_amx",
    ),
    # max_total_tokens sets the size, and engines may share the card.
    "cuda": dict(max_total_tokens=4096, host="127.0.0.1", mem_fraction_static=0.95)
    | dict(cuda_graph_max_bs_decode=4)
    | ({} if HAS_KERNELS else _WITHOUT_KERNELS),
}
# For comparing with our own decoder token by token, with requests that come and go.
_EXACT = dict(max_running_requests=4, random_seed=0, log_level="info")
DEFAULTS = {
    "cpu": MACHINE["cpu"] | _EXACT | dict(dtype="float32"),
    "cuda": MACHINE["cuda"] | _EXACT | dict(dtype="float16"),
}


def speculating(bundle, tree):
    """The engine's arguments for a bundle's models, with SGLang's own head."""
    models, (steps, topk, tokens) = bundle.manifest["models"], map(int, tree.split("/"))
    return dict(
        model_path=models["target"],
        speculative_algorithm=models["algorithm"],
        speculative_draft_model_path=models["draft"],
        speculative_num_steps=steps,
        speculative_eagle_topk=topk,
        speculative_num_draft_tokens=tokens,
    )


def as_flags(arguments):
    words = []
    for name, value in arguments.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += ["--" + name.replace("_", "-"), *map(str, values)]
    return words


def environment(device, more_models=()):
    models = Path(find_spec("sglang").origin).parent / "srt" / "models"
    used = "llama llama_eagle llama_eagle3 qwen2 qwen2_eagle qwen3 mimo mimo_mtp"
    unused = {path.stem for path in models.iterdir()} - {*used.split(), *more_models}
    env = os.environ | {
        # Without the first, SGLang opens a socket towards a public address to learn its own.
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "OMP_NUM_THREADS": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(unused),  # importing them is most of a start
    }
    for name in ("TRITON_INTERPRET", "PYTHONDONTWRITEBYTECODE"):
        env.pop(name, None)
    standins = []
    if device == "cpu":
        standins = ["cpu", "common"]
        env["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"  # else it wants a NUMA node for each rank
        env |= dict(SGLANG_USE_CPU_ENGINE="1", TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="")
    elif not HAS_KERNELS:
        standins = ["gpu", "common"]
        env["USE_TRITON_W8A8_FP8_KERNEL"] = "1"  # else an fp8 model needs CUTLASS's matmul
    paths = [*(str(STANDINS / name) for name in standins), env.get("PYTHONPATH")]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@contextmanager
def process(command, device, log, more_models=()):
    """Ends the process and its children on the way out."""
    with open(log, "w") as file:
        child = subprocess.Popen(
            command,
            env=environment(device, more_models),
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield child
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, 9)
        child.wait()


@dataclass
class Run:
    log: str
    answers: list | None  # None if the engine failed

    def __getitem__(self, part):
        assert self.answers is not None, self.log[-6000:]
        return [answer[part] for answer in self.answers]

    @property
    def accept_length(self):
        return sum(len(tokens) - 1 for tokens in self["tokens"]) / sum(self["cycles"])


def run_engine(
    prompts,
    *,
    new_tokens=48,
    sampling=None,
    device="cpu",
    seeds=(),
    sampled_on_cpu=False,
    more_models=(),
    request=None,
    **arguments,
):
    """Answer the prompts, lists of ids, in one batch. `new_tokens` may be one for each."""
    lengths = new_tokens if isinstance(new_tokens, list) else [new_tokens] * len(prompts)
    samplings = [
        dict(temperature=0, max_new_tokens=length) | (sampling or {}) for length in lengths
    ]
    for own, seed in zip(samplings, seeds, strict=False):
        own["sampling_seed"] = seed
    job = dict(
        engine=DEFAULTS[device] | arguments,
        prompts=prompts,
        sampling=samplings,
        request=request or {},
        sampled_on_cpu=sampled_on_cpu,
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(job, default=str))
        command = [sys.executable, str(Path(__file__).with_name("engine_main.py")), name]
        with process(command, device, folder / "log", more_models) as child:
            child.wait(timeout=900)
        result = folder / "answers.json"
        answers = json.loads(result.read_text()) if result.exists() else None
        return Run((folder / "log").read_text(), answers)
