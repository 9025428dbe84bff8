"""Each drafter and head in `vllm.LLM`: plain decoding's output, in our own decoder's cycles."""

import shutil

import pytest

from rdk.store.bundle import MAPS, PROBS
from rdk.store.manifest import Models
from tests.support import dflash, tiny
from tests.support.decoding import PROMPTS, copying_prompts, decoded, plain_greedy
from tests.support.quantising import FORMATS, quantised
from tests.support.served_models import make_dflash2
from tests.support.vllm import ON_GPU, run_engine, speculating, wider
from tests.support.vllm_models import make_deepseek

ASKED = PROMPTS[:3], [24, 12, 32]


def check(bundle, head, rdk, asked=ASKED, **arguments):
    models = bundle.about.models
    steps = dflash.BLOCK - 1 if models.algorithm == "DFLASH" else 3
    run = run_engine(*asked, rdk=rdk, **speculating(models, steps), **arguments)
    assert run["tokens"] == plain_greedy(bundle, *asked)
    cycles = decoded(bundle, head, f"{steps}/1/{steps + 1}", *asked)[1]
    # The GPU's 16 bits can tip a close draft.
    assert run["cycles"] == (pytest.approx(cycles, abs=1) if ON_GPU else cycles)
    assert f"RDK drafts with the {head} head" in run.log
    return run


@pytest.mark.xdist_group("looping")
@pytest.mark.parametrize("ranks", [wider(1), 2])
def test_the_boosted_head_restores_rows_and_follows_each_requests_context(bundles, ranks):
    """Prompts come in chunks, beside requests that decode."""
    bundle = bundles("looping")
    asked = [part[2:6] for part in copying_prompts(bundle)]
    more = dict(max_num_batched_tokens=32, max_num_seqs=3, tensor_parallel_size=ranks)
    if ranks > 1 and ON_GPU:
        pytest.skip("it needs two GPUs")
    run = check(bundle, "boosted", {"head": bundle.path}, asked, **more)
    assert sum(run["cycles"]) < 0.9 * sum(decoded(bundle, "restored", "3/1/4", *asked)[1])
    status = run["status"][0]
    assert 0 < status["accepted_outside_vocabulary"] < status["accepted_drafts"]
    assert (f"of the head's {3 * tiny.VOCAB // 4} rows here" in run.log) == (ranks > 1)


@pytest.mark.xdist_group("dflash")
def test_a_block_is_boosted_too(bundles):
    bundle = bundles("dflash-looping")
    asked = [part[:4] for part in copying_prompts(bundle)]
    run = check(bundle, "boosted", {"head": bundle.path}, asked)
    assert sum(run["cycles"]) < 0.9 * sum(decoded(bundle, "full", None, *asked)[1])


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        pytest.param("small", "sketch"),
        pytest.param("eagle", "prior", marks=pytest.mark.xdist_group("eagle")),
        *(wider("eagle", x) for x in ("full", "sketch", "mean-row", "affinity", "affinity-linear")),
        *(wider("eagle3", head) for head in ("full", "restored", "context")),
        *(wider(kind, head) for kind in ("small", "dflash") for head in ("pruned", "boosted")),
    ],
)
def test_a_head_by_name(bundles, kind, head):
    bundle = bundles(kind)
    files = {"token_map": bundle.path / MAPS["blend"], "probs": bundle.path / PROBS}
    check(bundle, head, files if head == "prior" else {"head": bundle.path, "method": head})


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        pytest.param("eagle", "pruned", marks=pytest.mark.xdist_group("eagle")),
        pytest.param("looping", "sketch", marks=pytest.mark.xdist_group("looping")),
        pytest.param("dflash-looping", "sketch", marks=pytest.mark.xdist_group("dflash")),
    ],
)
def test_greedy_drafts_make_no_tensor_as_wide_as_the_vocabulary(bundles, kind, head):
    """These heads have fewer rows than that, so their own scores cannot hide one."""
    bundle = bundles(kind)
    rdk = {"head": bundle.path, "method": head}
    run = check(bundle, head, rdk, (PROMPTS[:1], [16]), task="widths", enforce_eager=True)
    assert tiny.DIM in run["widths"] and tiny.VOCAB not in run["widths"] and run["hooked"] == 3


@pytest.mark.xdist_group("dflash")
def test_without_our_option_vllm_is_left_alone(bundles):
    """This also holds our decoder's DFlash to an engine's own."""
    bundle, asked = bundles("dflash-looping"), (PROMPTS[:2], [24, 24])
    arguments = speculating(bundle.about.models, dflash.BLOCK - 1)
    run = run_engine(*asked, task="widths", enforce_eager=True, **arguments)
    assert (run["tokens"], run["cycles"]) == decoded(bundle, "full", None, *asked)
    assert tiny.VOCAB in run["widths"] and not run["hooked"] and "RDK" not in run.log


def successors_of(target, prompts, lengths):
    after = tiny.successors(target)
    return [tiny.following(after, after[x[-1]], n) for x, n in zip(prompts, lengths, strict=True)]


@pytest.mark.parametrize("layout", ["qwen3.5", "deepseek", wider("mimo")])
def test_an_mtp_layer(tmp_path, layout):
    make = {"qwen3.5": tiny.make_qwen35, "deepseek": make_deepseek, "mimo": tiny.make_mtp_model}
    target = str(make[layout](tmp_path / "model"))
    arguments = speculating(Models(target, target, "NEXTN"), 2)
    more = {"qwen3.5": dict(language_model_only=True, enable_prefix_caching=False)}
    run = run_engine(*ASKED, rdk={"head": "auto"}, **arguments, **more.get(layout, {}))
    family = {"qwen3.5": "qwen3"}.get(layout)
    plain = tiny.make_lm(tmp_path / "plain", family=family) if family else target
    assert run["tokens"] == successors_of(plain, *ASKED)
    assert run.accept_length > 1.8 and run["status"][0]["accepted_drafts"]


def test_dflash2s_selector_gets_the_logits_that_vllms_own_head_gives(tmp_path):
    target, draft = dflash.make_dflash_target(tmp_path / "target"), make_dflash2(tmp_path / "draft")
    arguments = speculating(Models(str(target), str(draft), "DFLASH"), dflash.BLOCK - 1)
    theirs, ours = (run_engine(*ASKED, rdk=x, **arguments) for x in (None, {"method": "full"}))
    assert ours["tokens"] == successors_of(target, *ASKED) and ours.accept_length > 2
    assert ours["cycles"] == pytest.approx(theirs["cycles"], abs=ON_GPU)


@pytest.mark.matrix
def test_dflash2_with_auto(tmp_path):
    target, draft = dflash.make_dflash_target(tmp_path / "target"), make_dflash2(tmp_path / "draft")
    arguments = speculating(Models(str(target), str(draft), "DFLASH"), dflash.BLOCK - 1)
    run = run_engine(*ASKED, rdk={"head": "auto"}, **arguments)
    assert run["tokens"] == successors_of(target, *ASKED) and run.accept_length > 2
    assert run["status"][0]["head"] == "boosted"


@pytest.mark.matrix
def test_drafts_whose_length_goes_with_the_batch_size(bundles):
    bundle = bundles("looping")
    asked = copying_prompts(bundle)
    by_size = dict(num_speculative_tokens_per_batch_size=[(1, 2, 3), (3, 4, 1)])
    run = run_engine(*asked, rdk={"head": "auto"}, **speculating(bundle.about.models, **by_size))
    assert run["tokens"] == plain_greedy(bundle, *asked) and run["status"][0]["accepted_drafts"]


@pytest.mark.matrix
def test_new_weights_leave_the_output_right_and_are_reported(bundles, tmp_path):
    bundle = bundles("eagle")
    other = shutil.copytree(bundle.about.models.target, tmp_path / "other")
    tiny.edit_tensors(other, lambda x: x | {"lm_head.weight": x["lm_head.weight"].roll(2, 0)})
    arguments = speculating(bundle.about.models) | dict(task="reloading", weights=str(other))
    run = run_engine(PROMPTS[:1], [8], rdk={"head": bundle.path}, **arguments)
    assert run["tokens"] == successors_of(other, PROMPTS[:1], [8])
    assert "no longer matches the weights" in run.log


@pytest.mark.xdist_group("eagle")
@pytest.mark.parametrize("name", [x if x == "modelopt nvfp4" else wider(x) for x in FORMATS])
def test_a_quantised_head(bundles, tmp_path, name):
    if name in ("fp8 by block", "deepseek fp8"):
        pytest.skip("vLLM cannot load a head whose scales go by blocks")
    if not (ON_GPU or name.startswith("modelopt")):
        pytest.skip("vLLM has only compiled kernels for it")
    models = bundles("eagle").about.models
    target = quantised(models.target, tmp_path / "target", name)
    arguments = speculating(Models(str(target), models.draft, "EAGLE"))
    run = run_engine(*ASKED, rdk={"head": "auto"}, **arguments, dtype="bfloat16")
    assert run["tokens"] == successors_of(models.target, *ASKED) and run.accept_length > 2
