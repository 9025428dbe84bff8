"""DFlash, DFlash2, Gemma 4's assistant and multi-layer EAGLE, in real SGLang on the CPU."""

import re
import shlex

import pytest
from safetensors.torch import load_file

import rdk
from rdk.store.bundle import MAPS
from tests.support import served as support
from tests.support.commands import run
from tests.support.decoding import decoded, plain_greedy
from tests.support.dflash import make_dflash
from tests.support.engine import DEFAULTS, as_flags, environment, run_engine
from tests.support.served import FAMILIES, MODULES, TRAFFIC, case, make_models, shape
from tests.support.served_models import make_step35
from tests.support.server import printed_line, serving
from tests.support.tiny import edit_tensors, following, successors

pytestmark = pytest.mark.sglang
matrix = pytest.mark.matrix


STEP35 = ("step3p5", "step3p5_mtp")
# The CPU's attention has an assistant look up the target's sliding window by the full cache's ids.
WIDE_WINDOW = dict(swa_full_tokens_ratio=1.0)
EACH = [case(family) for family in FAMILIES]


@pytest.fixture
def served(family, tiny):
    return support.served(family, tiny.root / "served")


@pytest.mark.parametrize("family", EACH)
def test_a_record_holds_each_state_with_the_token_that_followed(served):
    assert served.own["tokens"][:4] == plain_greedy(served.bundle, TRAFFIC[:4], [50] * 4)
    support.assert_lessons_line_up(served.root / "record")


@pytest.mark.parametrize("family", EACH)
def test_the_full_head_drafts_as_sglangs_does(served):
    """With the prompts' log-probabilities, for which a drafter may be asked too."""
    ours, own = served.like_own("full", request=dict(return_logprob=True, logprob_start_len=0))
    assert ours == own


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        case(family, ranks, marks=[] if ranks == 1 + (family == "gemma4") else [matrix])
        for family in FAMILIES
        for ranks in (1, 2)
    ],
)
def test_each_request_drafts_from_its_own_context(served, family, ranks):
    """Twice over in three slots: each is reused, and the second round's prefixes are cached."""
    flags = dict(max_running_requests=3, chunked_prefill_size=16, tp_size=ranks)
    run = served.answer(served.prompts * 2, served.lengths * 2, **flags)
    assert run.log.count("RDK drafts with the boosted head") == ranks
    assert ranks == 1 or run.log.count("RDK scans 2048 of the head's 4096 rows") == 2
    support.assert_copies_from_its_own_context(served, run)
    if family == "dflash":
        alone = decoded(served.bundle, "boosted", None, served.prompts, served.lengths)[1]
        assert run["cycles"] == pytest.approx(alone * 2, abs=ranks - 1)


@pytest.mark.parametrize("family", [case("dflash")])
def test_sglangs_own_dflash_drafts_as_our_decoder_does(served):
    alone = decoded(served.bundle, "full", None, TRAFFIC[:6], [50] * 6)[1]
    assert served.own["cycles"][:6] == alone


def refusal(arguments, modules=MODULES):
    run = run_engine(TRAFFIC[:1], more_models=modules, **arguments, speculative_rdk_head="auto")
    assert run.answers is None
    return re.findall("RdkError: (.*)", run.log)[-1]


def test_an_assistant_with_centroids_is_refused(tmp_path):
    sparse = dict(use_ordered_embeddings=True, num_centroids=64, centroid_intermediate_top_k=4)
    assert "choose 256 of the 4,096 tokens" in refusal(make_models("gemma4", tmp_path, **sparse))


def step35(folder, steps, **changes):
    model = make_step35(folder, **changes)
    return dict(model_path=model, speculative_algorithm="EAGLE", **shape(steps, 1, steps + 1))


def test_layers_with_different_heads_are_refused(tmp_path):
    cause = refusal(step35(tmp_path, 3, head_noise=0.01), STEP35)
    assert "the layers of this Step3p5MTP have different heads" in cause


@matrix
@pytest.mark.parametrize(("steps", "noise"), [(3, 0), (1, 0.01)], ids=["copies", "as-advised"])
def test_layers_that_each_hold_a_head(tmp_path, steps, noise):
    arguments = step35(tmp_path, steps, head_noise=noise) | dict(more_models=STEP35)
    own = run_engine(TRAFFIC[:6], **arguments)
    ours = run_engine(TRAFFIC[:6], **arguments, speculative_rdk_method="full")
    assert "drafts pass through the full head" in ours.log
    assert ours.answers == own.answers and ours.accept_length > 1.5
    assert ours["tokens"][0] == following(successors(tmp_path), TRAFFIC[0][-1], 49)[1:]


@matrix
@pytest.mark.parametrize(
    ("family", "head"), [case(family, head) for family in FAMILIES for head in ("sketch", "pruned")]
)
def test_other_heads(served, head):
    if head == "sketch":
        ours, own = served.like_own(head)
        assert sum(ours) == pytest.approx(sum(own), rel=0.05)
    else:
        token_map = served.bundle.path / MAPS["freq"]
        served.like_own(head, speculative_token_map=token_map)


@matrix
@pytest.mark.parametrize("family", ["dflash", "dflash2"])
def test_a_quantised_head(served, tmp_path, monkeypatch):
    run = support.with_a_quantised_head(served, tmp_path, monkeypatch)
    assert "drafts pass through the boosted head" in run.log


@matrix
@pytest.mark.parametrize("family", ["dflash"])
def test_a_dflash_draft_with_a_head_of_its_own(served, tmp_path):
    """It lacks half of the tokens, so drafts from the target's head would do far better."""
    head = load_file(served.root / "target/model.safetensors")["lm_head.weight"]
    head[::2] = 0
    edit_tensors(
        make_dflash(tmp_path, has_own_lm_head=True), lambda x: x | {"lm_head.weight": head}
    )
    flags = dict(speculative_draft_model_path=tmp_path)
    own = served.start(TRAFFIC[:6], 40, **flags)
    ours = served.start(TRAFFIC[:6], 40, **flags, speculative_rdk_method="full")
    assert "drafts pass through the full head" in ours.log
    assert ours.answers == own.answers and 1.3 < ours.accept_length < 2.5


@matrix
@pytest.mark.parametrize("family", [case("gemma4")])
def test_an_assistants_tree(served, tmp_path):
    tree = shape(3, 2, 7)
    own = served.record(tmp_path, **tree)
    support.assert_lessons_line_up(tmp_path)
    assert served.like_own("full", **tree)[0] == own["cycles"][:6] != served.own["cycles"][:6]
    run = served.answer(served.prompts * 2, served.lengths * 2, **tree)
    support.assert_copies_from_its_own_context(served, run)


@matrix
@pytest.mark.parametrize("family", EACH)
def test_auto_learns_under_load(served, tmp_path):
    support.assert_auto_learns(served, tmp_path, "cpu", times=5, **WIDE_WINDOW)


@matrix
@pytest.mark.parametrize("family", [case("dflash2"), case("multi-layer")])
def test_sampled_drafts_leave_the_targets_distribution(served, family):
    flags = dict(speculative_use_rejection_sampling=family == "multi-layer")
    support.assert_samples_as_the_target(served, 600, 1.6, sampled_on_cpu=True, **flags)


@matrix
@pytest.mark.parametrize("family", EACH)
def test_building_in_the_engine_and_the_printed_line(family, tmp_path, monkeypatch):
    arguments = make_models(family, tmp_path)
    if family != "dflash2":  # SGLang verifies its sampled drafts in Triton alone
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name, value in environment("cpu", MODULES).items():
        monkeypatch.setenv(name, value)
    draft = arguments.get("speculative_draft_model_path")
    flags = DEFAULTS["cpu"] | WIDE_WINDOW | ({} if draft else dict(enable_multi_layer_eagle=True))
    run(
        *("build", arguments["model_path"], *(["--draft", draft] if draft else [])),
        *("--engine", "sglang", "--server-args", shlex.join(as_flags(flags))),
        *("--tokens", 3000, "--device", "cpu", "--out", tmp_path / "bundle"),
    )
    bundle = rdk.open_bundle(tmp_path / "bundle")
    with serving(line := printed_line(bundle), tmp_path, "cpu", MODULES) as server:
        tokens, accept_length = server.answer(TRAFFIC[0], 40)
        assert [tokens] == plain_greedy(bundle, TRAFFIC[:1], [40]) and accept_length > 1.5
        assert "RDK drafts with the boosted head" in server.log
    assert ("--enable-multi-layer-eagle" in line) == (family == "multi-layer")
