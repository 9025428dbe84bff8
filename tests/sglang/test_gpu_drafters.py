"""DFlash, DFlash2, Gemma 4's assistant and multi-layer EAGLE, in SGLang's CUDA graphs."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.support import served as support
from tests.support.decoding import decoded
from tests.support.served import FAMILIES, case, shape

pytestmark = [
    pytest.mark.sglang,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.skipif(not find_spec("flashinfer"), reason="needs SGLang's GPU packages"),
]

ONE_GRAPH = Path(support.__file__).with_name("one_graph.py")


@pytest.fixture
def served(family, tiny):
    return support.served(family, tiny.root / "served")


def graphs_for(*sizes):
    return dict(cuda_graph_bs_decode=list(sizes), cuda_graph_max_bs_decode=max(sizes))


def assert_in_graphs(log):
    assert re.search(r"Capture .*draft.* graph end", log, re.I), log[-6000:]
    assert "'disable_overlap_schedule': False" in log
    assert "kept eager" not in log


@pytest.mark.parametrize(
    ("family", "tree"), [*(case(family, "chain") for family in FAMILIES), case("gemma4", "tree")]
)
def test_the_context_inside_the_graphs(served, family, tree):
    """Three slots, in a graph for four, and each is reused."""
    flags = dict(max_running_requests=3, chunked_prefill_size=16, **graphs_for(4))
    flags |= shape(3, 2, 7) if tree == "tree" else {}
    run = served.answer(served.prompts * 2, served.lengths * 2, device="cuda", **flags)
    assert_in_graphs(run.log)
    support.assert_copies_from_its_own_context(served, run)
    if family == "dflash":
        alone = decoded(served.bundle, "boosted", None, served.prompts, served.lengths)[1]
        print(f"cycles {run['cycles']}, and in our decoder {alone}")
        assert run["cycles"] == pytest.approx(alone * 2, abs=1)


@pytest.mark.parametrize("family", [case("multi-layer")])
def test_all_layers_in_one_graph(served):
    flags = dict(max_running_requests=3, speculative_rdk_method=ONE_GRAPH, **graphs_for(4))
    run = served.answer(served.prompts * 2, served.lengths * 2, device="cuda", **flags)
    assert "Capture single-CG draft extend end" in run.log
    support.assert_copies_from_its_own_context(served, run)


@pytest.mark.parametrize(
    ("family", "head"), [*(case(family, "full") for family in FAMILIES), case("dflash", "own")]
)
def test_drafts_and_records_as_sglang_does_on_the_cpu(served, head, tmp_path):
    """Thirteen requests at a time are too many for the graph, and fewer than twelve are padded."""
    flags = dict(speculative_rdk_method="full") if head == "full" else {}
    run = served.record(tmp_path, device="cuda", **graphs_for(12), **flags)
    assert_in_graphs(run.log)
    print(f"accept length {run.accept_length:.3f}, and on the CPU {served.own.accept_length:.3f}")
    assert run["tokens"] == served.own["tokens"]
    assert run.accept_length == pytest.approx(served.own.accept_length, rel=0.02)
    support.assert_lessons_line_up(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_auto_swaps_its_head_inside_the_graphs(served, tmp_path):
    flags = dict(dtype="float16", max_running_requests=32, **graphs_for(4, 32))
    log = support.assert_auto_learns(served, tmp_path, "cuda", times=8, **flags)
    assert_in_graphs(log)
    assert "Capture" not in log.partition("ready to roll")[2]


@pytest.mark.parametrize("family", [case("dflash2"), case("multi-layer")])
def test_sampled_drafts_leave_the_targets_distribution(served, family):
    flags = dict(speculative_use_rejection_sampling=family == "multi-layer")
    flags |= dict(device="cuda", **graphs_for(32))
    support.assert_samples_as_the_target(served, 3000, 1.7, **flags)


@pytest.mark.parametrize("family", ["dflash"])
def test_a_quantised_head_stays_inside_the_graph(served, tmp_path, monkeypatch):
    """SGLang's own sampler would leave it."""
    assert_in_graphs(
        support.with_a_quantised_head(served, tmp_path, monkeypatch, device="cuda").log
    )
