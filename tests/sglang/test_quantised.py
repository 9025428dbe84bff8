"""Quantised heads in real SGLang: on a GPU if there is one, inside its graphs."""

import pytest
import torch

import rdk
from tests.support import quantised_kernels
from tests.support.decoding import NEW_TOKENS, PROMPTS, decoded, plain_greedy
from tests.support.engine import CHAIN, run_engine, speculating
from tests.support.quantising import quantised

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.sglang
matrix = pytest.mark.matrix


@pytest.mark.parametrize(
    ("kind", "whose", "name", "more"),
    [
        ("eagle", "target", "int4 with zeros", dict(tp_size=2) if DEVICE == "cpu" else {}),
        ("eagle3", "target", "modelopt nvfp4", {}),  # its rows are restored from that head
        pytest.param("eagle3", "draft", "fp8 by row", {}, marks=matrix),
        pytest.param("eagle", "target", "modelopt fp8", {}, marks=matrix),
        pytest.param("eagle", "target", "nvfp4", {}, marks=matrix),
        pytest.param("eagle", "target", "int8 packed", {}, marks=matrix),
    ],
    ids=str,
)
def test_it_drafts_as_on_the_unpacked_head(
    bundles, tiny, tmp_path, monkeypatch, kind, whose, name, more
):
    models, twin = bundles(kind).manifest["models"], tmp_path / "twin"
    packed = quantised(models[whose], tmp_path / "packed", name, twin=twin)
    target, draft = ((models | {whose: twin})[key] for key in ("target", "draft"))
    bundle = rdk.build(target, tmp_path / "bundle", draft=draft, data=tiny.data, device="cpu")
    quantised_kernels.install(tmp_path, twin, monkeypatch)
    path = "model_path" if whose == "target" else "speculative_draft_model_path"
    flags = speculating(bundle, CHAIN) | {path: packed, "speculative_rdk_head": bundle.path}
    run = run_engine(PROMPTS, new_tokens=NEW_TOKENS, device=DEVICE, **flags, **more)
    assert run["tokens"] == plain_greedy(bundle)
    assert sum(run["cycles"]) == pytest.approx(sum(decoded(bundle, "boosted", CHAIN)[1]), rel=0.05)
    assert run.accept_length > 1.5
