"""Real SGLang on a GPU, with the Triton head inside its CUDA graphs."""

from importlib.util import find_spec

import pytest
import torch

import rdk
from rdk.corpus.documents import Document
from rdk.corpus.encoder import Encoder
from rdk.models.source import ModelSource
from rdk.sampling import Sampling
from rdk.store.contents import statistics_of
from rdk.store.record import read_record
from tests.support.auto import (
    TRAFFIC,
    assert_right_under_load,
    auto_line,
    await_refits,
    copying_length,
    status,
)
from tests.support.decoding import NEW_TOKENS, PROMPTS, copying_prompts, decoded, plain_greedy
from tests.support.engine import CHAIN, TREE, run_engine, speculating
from tests.support.sampling import exact_distribution, fit_p_value
from tests.support.server import printed_line, serving
from tests.support.smol import folder_of

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [
    pytest.mark.sglang,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.skipif(not find_spec("flashinfer"), reason="needs SGLang's GPU packages"),
]


def on_gpu(bundle, tree, prompts=PROMPTS, new_tokens=NEW_TOKENS, **more):
    arguments = speculating(bundle, tree) | dict(speculative_rdk_head=bundle.path) | more
    run = run_engine(prompts, new_tokens=new_tokens, device="cuda", **arguments)
    assert "RDK drafts with" in run.log and "Capture draft decode CUDA graph end" in run.log, (
        run.log[-6000:]
    )
    return run


@pytest.mark.parametrize("tree", [TREE, CHAIN])
def test_output_and_accept_length_match_the_cpus(bundles, tree):
    bundle = bundles("eagle")
    run = on_gpu(bundle, tree)
    on_cpu = run_engine(
        PROMPTS,
        new_tokens=NEW_TOKENS,
        **speculating(bundle, tree),
        speculative_rdk_head=bundle.path,
    )
    print(
        f"accept length {run.accept_length:.3f} on the GPU, {on_cpu.accept_length:.3f} on the CPU"
    )
    assert run["tokens"] == on_cpu["tokens"] == plain_greedy(bundle)
    assert run.accept_length == pytest.approx(on_cpu.accept_length, rel=0.03)


@pytest.mark.parametrize(
    ("kind", "head"),
    [("qwen3", "sketch"), ("eagle3", "sketch"), ("small", "sketch"), ("eagle", "affinity")],
)
def test_other_drafters_and_heads(bundles, kind, head):
    bundle = bundles(kind)
    run = on_gpu(bundle, CHAIN, speculative_rdk_method=head)
    assert run["tokens"] == plain_greedy(bundle)
    assert sum(run["cycles"]) == pytest.approx(sum(decoded(bundle, head, CHAIN)[1]), rel=0.03)


@pytest.mark.parametrize("tree", [CHAIN, "4/3/10"])
def test_the_context_inside_the_graphs(bundles, tree):
    """Three slots, in a graph for four, and each is reused."""
    bundle = bundles("looping")
    prompts, lengths = copying_prompts(bundle)
    flags = dict(max_running_requests=3, chunked_prefill_size=16)
    run = on_gpu(bundle, tree, prompts * 2, lengths * 2, **flags)
    assert run["tokens"] == plain_greedy(bundle, prompts, lengths) * 2
    alone = decoded(bundle, "boosted", tree, prompts, lengths)[1]
    assert run["cycles"] == pytest.approx(alone * 2, abs=1)


@pytest.mark.parametrize("draft", ["unquant", None], ids=["unquant", "inherited"])
def test_a_quantised_target(bundles, draft):
    bundle = bundles("eagle")
    run = on_gpu(bundle, CHAIN, quantization="fp8", speculative_draft_model_quantization=draft)
    assert run["tokens"] == plain_greedy(bundle)
    assert sum(run["cycles"]) == pytest.approx(sum(decoded(bundle, "boosted", CHAIN)[1]), rel=0.1)


@pytest.mark.parametrize(
    ("kind", "tree", "rejection"),
    [("sharp", TREE, False), ("sharp", CHAIN, True), ("looping", CHAIN, True)],
)
def test_sampled_output_follows_the_target(bundles, kind, tree, rejection):
    bundle, temperature = bundles(kind), 1.75
    prompt = copying_prompts(bundle)[0][0] if kind == "looping" else PROMPTS[0]
    run = on_gpu(
        bundle,
        tree,
        [prompt] * 3000,
        3,
        sampling=dict(temperature=temperature, ignore_eos=True),
        speculative_use_rejection_sampling=rejection,
        max_running_requests=32,
        cuda_graph_max_bs_decode=32,
    )
    answers = [tuple(tokens) for tokens in run["tokens"]]
    right, wrong = (exact_distribution(bundle, prompt, 3, Sampling(t)) for t in (temperature, 1.7))
    fits, misfits = fit_p_value(answers, right), fit_p_value(answers, wrong)
    print(f"p {fits:.3f}; at 1.7, {misfits:.1e}; accept length {run.accept_length:.2f}")
    assert fits > 0.001 > misfits
    assert run.accept_length > 1.3


def test_recording_leaves_out_graph_padding(bundles, tmp_path):
    """Three requests run in a graph for four. Overlapped scheduling would add a cycle to each."""
    more = dict(
        speculative_rdk_record=tmp_path, cuda_graph_bs_decode=[4], disable_overlap_schedule=True
    )
    run = on_gpu(bundles("eagle"), TREE, PROMPTS[:3], NEW_TOKENS[:3], **more)
    calibration = read_record(tmp_path).calibration
    states = (calibration.fit + calibration.rest).drafter
    assert 0.5 < states.count / (22 * sum(run["cycles"])) <= 33 / 22  # a step's rows take turns
    built = statistics_of(bundles("eagle")).drafter
    assert states.variance.trace() == pytest.approx(built.variance.trace(), rel=0.2)


@pytest.mark.parametrize("tree", [CHAIN, "4/3/10"])
def test_auto_swaps_its_head_inside_the_graphs(bundles, tmp_path, tree):
    bundle = bundles("looping")
    flags = dict(dtype="float16", max_running_requests=32, cuda_graph_max_bs_decode=32)
    with serving(auto_line(bundle, tree), tmp_path, "cuda", **flags) as server:
        captures, prompts = server.log.count("CUDA graph begin"), copying_prompts(bundle)[0][::2]
        own = 80 / sum(decoded(bundle, "full", tree, prompts, [21] * 4)[1])
        assert copying_length(server, bundle) > 1.2 * own
        for refits in (1, 2):
            assert_right_under_load(server, bundle, TRAFFIC, 40, times=12)
            await_refits(server, refits)
        assert copying_length(server, bundle) > 1.2 * own
        assert server.log.count("CUDA graph begin") == captures > 0
        assert not status(server)["refits"]["failed"]


@pytest.mark.parametrize("drafter", ["eagle", "eagle3-12288"])
def test_the_printed_line_with_a_trained_drafter(outside_data, tmp_path, drafter):
    draft = outside_data / "drafters" / drafter
    bundle = rdk.build(folder_of(SMOL_135M), tmp_path / "bundle", draft=draft, tokens=30_000)
    ids = Encoder(ModelSource(SMOL_135M).tokenizer, 49_152).prompt(
        Document("What is a comet?", "", "")
    )
    with serving(printed_line(bundle), tmp_path, "cuda") as server:
        assert server.answer(ids, 128)[1] > 1.8
        assert "RDK drafts with the boosted head" in server.log
