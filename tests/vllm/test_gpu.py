"""What only a GPU can show. There, this folder's other tests also run in CUDA graphs."""

from pathlib import Path

import pytest

import rdk
from rdk.corpus.builtin import builtin_prompts
from rdk.store.manifest import Models
from tests.support.decoding import copying_prompts, decoded, plain_greedy
from tests.support.smol import SMOL, folder_of, source_of
from tests.support.vllm import ON_GPU, run_engine, speculating

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.mark.parametrize(("kind", "steps"), [("looping", 3), ("dflash-looping", 4)])
def test_the_head_runs_in_graphs_and_the_host_never_waits_for_it(bundles, kind, steps):
    """Three requests at a time run in graphs for four."""
    bundle = bundles(kind)
    asked = copying_prompts(bundle)
    arguments = speculating(bundle.about.models, steps)
    run = run_engine(*asked, task="in_graphs", rdk={"head": bundle.path}, **arguments)
    assert run["tokens"] == plain_greedy(bundle, *asked)
    cycles = decoded(bundle, "boosted", f"{steps}/1/{steps + 1}", *asked)[1]
    print(run["cycles"], cycles, run["calls"], run["waits"], run["status"])
    assert sum(run["cycles"]) == pytest.approx(sum(cycles), rel=0.02, abs=1)
    assert run["calls"]["step"] <= len(asked[0]) < run["calls"]["draft"] / 2  # after a prefill
    assert any(file.endswith("vllm_tasks.py") for file in run["waits"])
    assert not any(Path(file).is_relative_to(Path(rdk.__file__).parent) for file in run["waits"])
    assert "JIT compilation during inference: _scan" not in run.log
    assert run["status"][0]["audited_states"] and run["status"][0]["agreement"] > 0.8


@pytest.mark.parametrize(("drafter", "kind"), [("eagle", "EAGLE"), ("eagle3-12288", "EAGLE3")])
def test_auto_swaps_a_refit_into_the_graphs(outside_data, drafter, kind):
    turns = [document.content for document in builtin_prompts()][:96]
    chat = source_of(SMOL).tokenizer.apply_chat_template
    prompts = [ids[-150:] for ids in chat(turns, add_generation_prompt=True, return_dict=False)]
    run = run_engine(
        prompts[:32],
        [96] * 32,
        task="learn",
        traffic=(prompts[32:], [96] * 64),
        rdk={"head": "auto"},
        max_num_seqs=16,
        **speculating(Models(folder_of(SMOL), str(outside_data / "drafters" / drafter), kind)),
    )
    before = run["before"]
    first = sum(len(tokens) - 1 for tokens in before["tokens"]) / sum(before["cycles"])
    print(f"accept length {first:.3f} at first, then {run.accept_length:.3f}", run["status"])
    assert run["status"][0]["refits"]["taken"] and not run["status"][0]["refits"]["failed"]
    assert run.accept_length > first


def test_a_refit_fits_beside_a_cache_that_vllm_sizes_itself(bundles):
    bundle = bundles("looping")
    asked = copying_prompts(bundle)
    more = dict(kv_cache_memory_bytes=None, gpu_memory_utilization=0.1, max_num_seqs=8)
    more |= dict(task="learn", traffic=(asked[0], [150] * 8), rdk={"head": "auto"})
    run = run_engine(*asked, **more, **speculating(bundle.about.models))
    assert run["tokens"] == plain_greedy(bundle, *asked) and "RDK sets aside" in run.log
    assert run["status"][0]["refits"]["taken"]
