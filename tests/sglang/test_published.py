"""The printed line, word for word, on tiny models with the quirks of the published ones."""

import shlex
import shutil

import pytest
import torch

import rdk
from rdk.store.record import read_record
from tests.support import tiny as models
from tests.support.commands import run
from tests.support.decoding import PROMPTS, decoded, decoder_for, plain_greedy
from tests.support.engine import (
    CHAIN,
    MACHINE,
    TREE,
    as_flags,
    environment,
    run_engine,
    speculating,
)
from tests.support.server import printed_line, serving

pytestmark = pytest.mark.sglang

LLAMA_3_1 = dict(
    dtype="bfloat16",
    max_position_embeddings=131_072,
    rope_parameters=dict(
        rope_type="llama3",
        rope_theta=5e5,
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=8192,
    ),
)
ITS_DRAFT = dict(dtype="float16", max_position_embeddings=2048)


def without(name):
    return lambda tensors: {key: x for key, x in tensors.items() if not key.startswith(name)}


def assert_serves_like_our_decoder(server, bundle, head="boosted"):
    tokens, accept_length = server.answer(PROMPTS[4], 48)
    ours, (cycles,) = decoded(bundle, head, TREE, PROMPTS[4:5], [48])
    assert [tokens] == ours == plain_greedy(bundle, PROMPTS[4:5], [48])
    assert accept_length == pytest.approx(47 / cycles, rel=0.15) and accept_length > 1.2


@pytest.fixture(scope="module")
def readme(tiny, tmp_path_factory):
    """The README's pair: the draft has a shorter context, another dtype, and no bias."""
    root = tmp_path_factory.mktemp("readme")
    target = models.edit_config(models.make_lm(root / "target"), **LLAMA_3_1)
    draft = models.edit_tensors(models.make_eagle(root / "draft", **ITS_DRAFT), without("fc.bias"))
    return rdk.build(target, root / "bundle", draft=draft, data=tiny.data, device="cpu")


@pytest.mark.xdist_group("readme")
def test_the_readmes_pair(readme, tmp_path):
    with serving(
        printed_line(readme), tmp_path, speculative_rdk_record=tmp_path / "record"
    ) as server:
        assert_serves_like_our_decoder(server, readme)
        for settled in ("raised to the target's 131,072", "target's torch.bfloat16", "no fc.bias"):
            assert settled in server.log
        server.post("/flush_cache")
        saved = read_record(tmp_path / "record").calibration.fit.counts.sum()
        server.answer(PROMPTS[0], 5)
        server.process.terminate()
        server.process.wait(120)
    assert read_record(tmp_path / "record").calibration.fit.counts.sum() == saved + 5


@pytest.mark.xdist_group("readme")
def test_the_line_for_a_map_alone_starts_stock_sglang(readme, tiny, tmp_path):
    bundle = rdk.build(readme.about.models.target, tmp_path / "maps", data=tiny.data, device="cpu")
    draft = models.make_eagle(tmp_path / "draft", **ITS_DRAFT)
    with serving(
        printed_line(bundle).replace("DRAFT", shlex.quote(str(draft))), tmp_path
    ) as server:
        tokens, accept_length = server.answer(PROMPTS[4], 48)
        assert [tokens] == plain_greedy(bundle, PROMPTS[4:5], [48]) and accept_length > 1.1
        assert "RDK" not in server.log


@pytest.mark.xdist_group("readme")
def test_bench_starts_that_pair_with_sglangs_own_head(readme, tiny, engine_environment):
    flags = shlex.split(printed_line(readme))[2:-2] + as_flags(MACHINE["cpu"])
    workload = rdk.Workload(dataset_path=str(tiny.data), num_prompts=2, sharegpt_output_len=24)
    assert rdk.bench(flags, workload).accept_length > 2


@pytest.mark.xdist_group("readme")
def test_a_missing_bias_is_zero_and_a_json_map_serves(readme, tmp_path):
    rdk.convert(readme, tmp_path / "map.json")
    flags = dict(
        speculative_token_map=tmp_path / "map.json", speculative_rdk_record=tmp_path / "record"
    )
    served = run_engine(PROMPTS[4:5], new_tokens=2, **speculating(readme, "1/1/2"), **flags)
    ids = torch.tensor(PROMPTS[4] + served["tokens"][0])
    assert "RDK drafts with the pruned head" in served.log

    calibration, decoder = read_record(tmp_path / "record").calibration, decoder_for(readme.path)
    with torch.no_grad():
        (ours,) = decoder.drafter.states([ids], [decoder.target.states([ids])[0].features], 1)
    theirs = (calibration.fit + calibration.rest).drafter.mean.float()
    torch.testing.assert_close(theirs, ours[0, -1], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Eagle3LlamaForCausalLM"])
def test_eagle3_under_another_name_and_with_tied_embeddings(bundles, tiny, tmp_path, name):
    pair = bundles("eagle3").about.models
    target = models.edit_config(shutil.copytree(pair.target, tmp_path / "target"), **LLAMA_3_1)
    draft = shutil.copytree(pair.draft, tmp_path / "draft")
    models.edit_config(draft, architectures=[name], tie_word_embeddings=True, **ITS_DRAFT)
    if name == "Eagle3LlamaForCausalLM":  # and with no head of its own
        models.edit_tensors(draft, without(("lm_head", "d2t", "t2d")))
        models.edit_config(draft, draft_vocab_size=models.VOCAB)
    bundle = rdk.build(target, tmp_path / "bundle", draft=draft, data=tiny.data, device="cpu")
    with serving(printed_line(bundle), tmp_path) as server:
        assert_serves_like_our_decoder(server, bundle)


def test_qwen35s_mtp_layer_keeps_its_kind_and_shape(tmp_path, monkeypatch, engine_environment):
    model, more = models.make_qwen35(tmp_path / "model"), ["qwen3_5", "qwen3_5_mtp"]
    no_snapshots = dict(disable_radix_cache=True)  # of Mamba states, which the CPU engine lacks
    for name, value in environment("cpu", more).items():
        monkeypatch.setenv(name, value)
    flags = shlex.join(
        as_flags(MACHINE["cpu"] | no_snapshots) + rdk.TreeShape(2, 1, 3).server_args()
    )
    run(
        "build",
        model,
        "--engine=sglang",
        "--tokens=2000",
        "--server-args",
        flags,
        "--out",
        tmp_path / "out",
    )
    line = printed_line(rdk.open_bundle(tmp_path / "out"))
    assert "NEXTN --speculative-num-steps 2 --speculative-eagle-topk 1" in line
    with serving(line, tmp_path, more_models=more, **no_snapshots) as server:
        assert server.answer(PROMPTS[4], 48)[1] > 1.5
        assert "RDK drafts with the boosted head" in server.log


def test_another_drafter_of_the_same_target_is_refused(bundles):
    other = speculating(bundles("sharp"), CHAIN)
    served = run_engine(PROMPTS, **other, speculative_rdk_head=bundles("eagle").path)
    assert served.answers is None and "was built for another drafter" in served.log
