"""With our option, anything wrong stops the start-up with its cause."""

import pytest

from rdk.errors import RdkError
from rdk.vllm.options import options_in
from tests.support import dflash
from tests.support.decoding import PROMPTS, plain_greedy
from tests.support.vllm import MACHINE, in_fork, run_engine, speculating, wider

pytestmark = pytest.mark.xdist_group("eagle")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("auto", "takes an object"),
        ({"haed": "auto"}, "has no key 'haed': choose from head, method"),
        ({"head": 3}, "is a name or a path, not 3"),
        ({"head": ""}, "is a name or a path, not ''"),
        ({"head": "auto", "refit": "yes"}, "is true or false"),
    ],
)
def test_a_bad_entry(entry, cause):
    with pytest.raises(RdkError, match=cause):
        options_in({"rdk": entry})


def test_a_server_that_cannot_take_the_head(bundles, tmp_path):
    models, auto = (bundle := bundles("eagle")).about.models, {"head": "auto"}
    dspark = dflash.make_dflash(tmp_path, architectures=["Qwen3DSparkModel"], markov_rank=8)

    def drafter(method, **more):
        return dict(speculative_config=dict(method=method, num_speculative_tokens=4, **more))

    cases = {
        "give --speculative-config": (auto, dict(speculative_config=None)),
        "it runs with the methods eagle3, eagle": (auto, drafter("ngram_gpu")),
        "Markov bias": (auto, drafter("dspark", model=str(dspark))),
        "pipeline parallelism": (auto, dict(pipeline_parallel_size=2)),
        "draft_lm_head_quantization": (auto, speculating(models, draft_lm_head_quantization="fp8")),
        "unknown head 'best'": ({"method": "best"}, {}),
        "needs a token map": ({"method": "pruned"}, {}),
        "refit themselves": ({"head": str(bundle.path), "method": "full", "refit": True}, {}),
        "nowhere": ({"head": "nowhere"}, {}),
    }
    arguments = {
        cause: MACHINE | speculating(models) | more | {"additional_config": {"rdk": entry}}
        for cause, (entry, more) in cases.items()
    }
    run = in_fork("refusals", arguments)
    assert not {cause: run[cause] for cause in cases if cause not in str(run[cause])}


def sabotaged(bundle, how):
    arguments = speculating(bundle.about.models) | dict(rdk={"head": bundle.path})
    return run_engine(PROMPTS[:1], [6], task="sabotaged", how=how, **arguments)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        wider("own matmul", "has no plain head to replace"),
        ("own scale", "are not those of its head"),
        ("own sampler", "drafts without RDK's head"),
        ("missing hook", "0.99.0 lacks what it hooks: vllm.v1.worker.gpu.spec_decode.speculator:"),
    ],
)
def test_a_draft_step_that_rdk_does_not_know(bundles, how, cause):
    assert cause in sabotaged(bundles("eagle"), how).error


def test_an_untested_version_runs_with_a_warning(bundles):
    run = sabotaged(bundle := bundles("eagle"), "only its number")
    assert run["tokens"] == plain_greedy(bundle, PROMPTS[:1], [6])
    assert "RDK was tested with vLLM 0.36.0 and 0.35.0. 0.99.0 has all that it hooks" in run.log


@pytest.mark.matrix
def test_a_bundle_of_another_drafter(bundles):
    arguments = speculating(bundles("sharp").about.models)
    run = run_engine(PROMPTS[:1], [6], rdk={"head": bundles("eagle").path}, **arguments)
    assert "was built for another drafter" in run.error
