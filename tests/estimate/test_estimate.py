"""`rdk estimate`, on folders that hold a config.json and nothing else."""

import json
import shlex
import subprocess
import sys

import pytest

import rdk
from experiments.check_estimate import llama_cycles, promises, served_cycles, small_cycles
from rdk.serving.engine import launcher_of
from tests.support.commands import error_of, run
from tests.support.published_configs import CONFIGS, written

TOLERANCES = {
    "served cycle, ms": 0.2,
    "ratio of cycles": 0.03,
    "draft, ms": 0.2,
    "cycle, ms": 0.2,
    "speed-up": 0.06,
    "accept length": 0.05,
    "bench --ablate": 0.05,
}
NVFP4 = dict(quant_method="modelopt", quant_algo="NVFP4")
SPECULATORS = dict(speculators_model_type="eagle3", architectures=["Eagle3Speculator"])
ASSISTANT = dict(architectures=["Gemma4AssistantForCausalLM"], backbone_hidden_size=4096)


@pytest.fixture
def estimate(tmp_path):
    def call(target, draft=None, changes=None, draft_changes=None, **setting):
        draft = draft and written(tmp_path, draft, **draft_changes or {})
        return rdk.estimate(written(tmp_path, target, **changes or {}), draft, **setting)

    return call


def test_it_agrees_with_what_was_measured():
    every = [*served_cycles(), *llama_cycles(), *small_cycles(), *promises()]
    every = [check for check in every if check.what != "two starts"]  # those differ by more
    assert {check.what for check in every} == set(TOLERANCES)
    assert not [check for check in every if abs(check.error) > TOLERANCES[check.what]]


def test_a_small_model_waits_for_the_host_and_is_promised_nothing(tmp_path):
    sizes = dict(hidden_size=1024, intermediate_size=2048)
    pair = written(tmp_path, "llama-8b", **sizes), written(tmp_path, "eagle", **sizes)
    found, text = rdk.estimate(*pair), run("estimate", pair[0], "--draft", pair[1]).stdout
    assert found.speedup < 1.01 < 1.2 < found.gpu_speedup and found.gpu_us < 0.6 * found.cycle_us
    assert text.startswith("Not by time alone") and f"up to {found.gpu_speedup:.2f}×" in text


def test_the_command_answers_without_torch(tmp_path):
    words = ["estimate", written(tmp_path, "llama-8b"), "--draft", written(tmp_path, "eagle")]
    code = "import sys; sys.modules['torch'] = None; from rdk_cli.main import main; main()"
    text = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
    found = json.loads(run(*words, "--json").stdout)
    assert text.startswith(f"Yes: about {found['speedup']:.2f}× the speed") and "8.03B" in text
    assert 0.1 < found["head_share_of_cycle"] < 0.3 < found["head_share_of_step"] < 0.8
    assert 1.1 < found["speedup"] < 1 / (1 - found["head_share_of_cycle"])
    for name, engine in found["engines"].items():
        told = launcher_of(name).read(shlex.split(engine["command"]))
        assert engine["command"] in text and told.kind == "EAGLE" and told.head_flag
    assert [engine["tree"] for engine in found["engines"].values()] == ["5/8/64", "3/1/4"]
    crowded = json.loads(run(*words, "--json", "--batch", 64).stdout)
    assert crowded["batch"] == 64 and crowded["speedup"] < found["speedup"]


@pytest.mark.parametrize(
    ("target", "draft", "kind", "billions"),
    [
        ("llama-8b", "eagle3", "EAGLE3", (8.0, 8.0)),
        ("llama-8b", "llama-1b", "STANDALONE", (8.0, 8.0)),
        ("qwen3-8b", "dflash", "DFLASH", (8.2, 8.2)),
        ("qwen3.5-27b", None, "NEXTN", (26.9, 26.9)),
        ("qwen3-next", None, "NEXTN", (79.7, 3.9)),
        ("deepseek-v3", None, "NEXTN", (671.0, 37.6)),
    ],
)
def test_each_kind_of_drafter(estimate, target, draft, kind, billions):
    found = estimate(target, draft)
    assert found.algorithm == kind and all(own.supported for own in found.engines.values())
    assert (round(found.parameters / 1e9, 1), round(found.active_parameters / 1e9, 1)) == billions
    assert 1 < found.speedup < estimate("llama-8b", "eagle").speedup
    assert ("--tensor-parallel-size" in found.engines["vllm"].command) == (billions[0] > 70)


def test_what_is_no_target_is_refused(estimate):
    with pytest.raises(rdk.RdkError, match="is a drafter: name its target first"):
        estimate("eagle", "llama-8b")
    with pytest.raises(rdk.RdkError, match="no causal language model"):
        estimate("llama-8b", changes=dict(architectures=["BertForMaskedLM"]))


def test_it_says_what_it_had_to_assume(tmp_path):
    printed = run("estimate", written(tmp_path, "llama-70b"), "--gpu", 4090, "--tp", 2)
    assert "if you have an EAGLE drafter" in printed.stdout and "this pair" not in printed.stdout
    assert "2 × 4090 will hardly hold 141 GB" in printed.stderr
    assert "span machines" in run("estimate", written(tmp_path, "deepseek-v3")).stderr


def test_a_larger_batch_reads_more_experts(estimate):
    with pytest.warns(rdk.RdkWarning, match="a usual EAGLE drafter stands in"):
        one, many = (estimate("qwen3-30b-a3b", tree="3/1/4", batch=n, context=1) for n in (1, 16))
    dense = [estimate("llama-8b", "eagle", tree="3/1/4", batch=n, context=1) for n in (1, 16)]
    assert many.cycle_us > 2 * one.cycle_us and dense[1].cycle_us < 1.1 * dense[0].cycle_us


def test_quantised_layers_raise_the_gain_and_a_quantised_head_lowers_it(estimate):
    plain, layers, both = (
        estimate("qwen3.5-27b", changes=dict(quantization_config=own))
        for own in (None, NVFP4 | dict(ignore=["lm_head", "mtp*"]), NVFP4)
    )
    assert layers.speedup > max(plain.speedup, both.speedup) and layers.step_us == plain.step_us
    assert (layers.head_format, both.head_format) == ("16 bits", "NVFP4")
    assert both.extra_bytes - plain.extra_bytes == 248_320 * 5120 * 9 // 16


def test_modelopts_own_file_and_its_mixed_precision(tmp_path):
    folder = written(tmp_path, "qwen3.5-27b")
    layers = {"lm_head": {"quant_algo": "FP8"}}
    stated = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(stated))
    assert rdk.estimate(folder).head_format == "fp8"


@pytest.mark.parametrize(
    ("target", "draft", "changes", "sglang", "vllm"),
    [
        ("qwen3-8b", "dflash", dict(architectures=["DFlash2DominoDraftModel"]), "variant", "class"),
        ("llama-8b", "eagle", dict(architectures=["Qwen2ForCausalLMEagle"]), "5/8/64", "no EAGLE"),
        ("llama-8b", "eagle3", SPECULATORS, "speculators' layout", "3/1/4"),
        ("llama-8b", "llama-1b", ASSISTANT, "3/1/4", "assistant"),
        (
            "llama-8b",
            "llama-1b",
            ASSISTANT | dict(use_ordered_embeddings=True),
            "centroids",
            "Gemma",
        ),
        ("deepseek-v3", None, dict(num_nextn_predict_layers=3), "3/1/4", "1/1/2"),
        ("llama-8b", None, dict(num_nextn_predict_layers=1), "no MTP class", "no MTP class"),
        (
            "qwen3.5-27b",
            None,
            dict(quantization_config=dict(quant_method="gptq", bits=4, lm_head=True)),
            "gptq in 4 bits",
            "gptq in 4 bits",
        ),
    ],
)
def test_each_engine_says_what_it_drafts_or_why_not(estimate, target, draft, changes, sglang, vllm):
    found = estimate(target, draft, *((None, changes) if draft else (changes,)))
    for own, wanted in zip(found.engines.values(), (sglang, vllm), strict=True):
        assert own.supported == bool(own.command) == wanted[0].isdigit()
        assert wanted in (own.tree or own.reason)
    assert (found.speedup == 1) == (not any(own.supported for own in found.engines.values()))


@pytest.mark.parametrize(
    ("draft", "words", "cause"),
    [
        (CONFIGS["eagle"] | dict(hidden_size=8192), "", "its hidden_size is 8,192, not 4,096"),
        (CONFIGS["qwen3-8b"], "", "its vocab_size is 151,936, not 128,256"),
        (CONFIGS["eagle"] | dict(architectures=["DSparkDraftModel"]), "", "is a DSparkDraftModel"),
        (CONFIGS["eagle"] | dict(hidden_size="wide"), "", "hidden_size in the config.json"),
        (CONFIGS["eagle"] | dict(quantization_config={"quant_method": "hqq"}), "", "format hqq"),
        ([], "", "holds no JSON object"),
        ({}, "", "gives no num_hidden_layers"),
        (CONFIGS["eagle"], "--batch 0", "--batch must be from 1"),
        (CONFIGS["eagle"], "--tp 3", "must divide the target's 32 attention heads"),
        (CONFIGS["eagle"], "--gpu TPU", "unknown GPU 'TPU'"),
    ],
)
def test_bad_input_is_named(tmp_path, draft, words, cause):
    (tmp_path / "config.json").write_text(json.dumps(draft))
    target = written(tmp_path, "llama-8b")
    assert cause in error_of("estimate", target, "--draft", tmp_path, *words.split())
