"""Fitting a head from the engine's own states."""

import shlex

import pytest
import torch

import rdk
from rdk.store.bundle import MAPS, PROBS
from rdk.store.record import read_record
from tests.support import tiny as models
from tests.support.commands import run
from tests.support.decoding import NEW_TOKENS, PROMPTS, decoded, plain_greedy
from tests.support.engine import CHAIN, DEFAULTS, TREE, as_flags, run_engine, speculating

pytestmark = pytest.mark.sglang


def test_record_then_fit(bundles, tmp_path):
    bundle, record = bundles("eagle3"), tmp_path / "record"
    prompts = [[0, token] for token in range(300, 4000, 50)]
    served = run_engine(
        prompts, new_tokens=16, **speculating(bundle, "3/2/4"), speculative_rdk_record=record
    )
    assert served["tokens"][:4] == plain_greedy(bundle, prompts[:4], [16] * 4)

    calibration = read_record(record).calibration
    written = torch.tensor([token for answer in served["tokens"] for token in answer])
    assert torch.equal(calibration.fit.counts, torch.bincount(written, minlength=models.VOCAB))
    assert calibration.fit.drafter.count + calibration.rest.drafter.count == 5 * sum(
        served["cycles"]
    )
    assert 0 < len(calibration.held_out) == calibration.rest.drafter.count

    printed = run(
        "build", "--from-record", record, "--out", tmp_path / "fitted", "--device", "cpu"
    ).stdout
    assert MAPS["var"] in printed and PROBS in printed and "need the target's" in printed
    fitted = rdk.open_bundle(tmp_path / "fitted")
    assert (fitted.path / MAPS["freq"]).exists()
    assert sum(decoded(fitted, "sketch", TREE)[1]) <= 1.1 * sum(decoded(fitted, "full", TREE)[1])


@pytest.fixture(scope="module")
def mtp_model(tmp_path_factory):
    """Of a model type that SGLang knows and transformers does not."""
    model = models.make_mtp_model(tmp_path_factory.mktemp("mtp") / "model")
    return models.edit_config(model, model_type="nanbeige")


def test_a_models_own_mtp_layer_gets_a_head(mtp_model, tmp_path, engine_environment):
    flags = shlex.join(
        as_flags(
            DEFAULTS["cpu"]
            | dict(
                speculative_num_steps=2, speculative_eagle_topk=2, speculative_num_draft_tokens=4
            )
        )
    )
    run(
        "build",
        mtp_model,
        "--engine",
        "sglang",
        "--tokens",
        3000,
        "--server-args",
        flags,
        "--device",
        "cpu",
        "--out",
        tmp_path / "bundle",
    )
    bundle = rdk.open_bundle(tmp_path / "bundle")
    assert bundle.manifest["results"]["heads"]["sketch"]["retention"] > 90

    arguments = speculating(bundle, CHAIN) | dict(
        speculative_algorithm="NEXTN", speculative_rdk_head=bundle.path
    )
    served = run_engine(PROMPTS, new_tokens=NEW_TOKENS, **arguments)
    models.edit_config(mtp_model, model_type="qwen2")
    assert served["tokens"] == plain_greedy(bundle)
    assert "RDK drafts with the boosted head" in served.log
    assert served.accept_length > 1.5
    with pytest.raises(rdk.RdkError, match="only an engine can run"):
        rdk.compare(bundle)
