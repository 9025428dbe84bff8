"""Quantised heads: reading each layout, and every head on one."""

import pytest
import torch

import rdk
from experiments.formats import FORMATS, packed
from rdk.heads.full import FullHead
from rdk.heads.head import top_tokens
from rdk.heads.prior import MeanRowHead, PriorHead
from rdk.heads.pruned import PrunedHead
from rdk.heads.sketch.quick import quick_fit
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer, Shard
from rdk.quantised import Quantised, stored_weight
from rdk.serving.auto import from_weights
from rdk.store.materials import make_head
from tests.support.sketches import random_problem

DIM = 192  # one and a half blocks
WEIGHT, HIDDEN = random_problem(1000, DIM)


@pytest.mark.parametrize("name", FORMATS)
def test_rows_are_what_the_makers_library_unpacks(name):
    stored = packed(WEIGHT, name)
    weight, rows = stored.read(torch.float32), torch.tensor([[999, 3], [128, 127]])
    # For NVFP4, the library rounds to bfloat16.
    close = dict(atol=0, rtol=2**-6 if name == "nvfp4" else 1e-6)
    torch.testing.assert_close(weight.dense(), stored.unpacked, **close)
    assert (weight.dense() - WEIGHT).norm() < 0.12 * WEIGHT.norm()
    assert torch.equal(weight[rows], weight.dense()[rows])
    assert torch.equal(weight[100:300].dense(), weight.dense()[100:300])
    assert weight.codes.data_ptr() in {tensor.data_ptr() for tensor in stored.tensors.values()}


def test_other_makers_names_for_the_same_layouts():
    ours = packed(WEIGHT, "nvfp4")
    modelopt = dict(
        weight=ours.tensors["weight_packed"],
        weight_scale=ours.tensors["weight_scale"],
        weight_scale_2=1 / ours.tensors["weight_global_scale"][0],
        input_scale=torch.tensor(7.0),
        w_zp=torch.empty(0),
    )
    read = stored_weight(modelopt, DIM, torch.float32, {"quant_method": "modelopt"})
    torch.testing.assert_close(read.dense(), ours.read(torch.float32).dense())

    ours = packed(WEIGHT, "fp8 by block")
    deepseek = dict(weight=ours.tensors["weight"], weight_scale_inv=ours.tensors["weight_scale"])
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    read = stored_weight(deepseek, DIM, torch.float32, config)
    torch.testing.assert_close(read.dense(), ours.unpacked)
    with pytest.raises(rdk.RdkError, match="fit no block size"):
        stored_weight(deepseek, DIM, torch.float32)


def zeros(columns, dtype):
    return torch.zeros(8, columns, dtype=dtype)


SCALE = torch.ones(8, 1)


@pytest.mark.parametrize(
    ("tensors", "method", "named"),
    [
        (dict(qweight=zeros(8, torch.int32), scales=SCALE), "gptq", r"gptq \(GPTQ or AWQ"),
        (dict(weight=zeros(64, torch.int8), SCB=SCALE), "bitsandbytes", "bitsandbytes"),
        (dict(weight=zeros(64, torch.float8_e4m3fn)), "", "float8_e4m3fn with no scale"),
        (dict(weight=zeros(64, torch.float8_e5m2), weight_scale=SCALE), "fp8", "e5m2"),
        (dict(weight=zeros(8, torch.int32), weight_scale=SCALE), "quark", "quark"),
        (dict(weight=zeros(32, torch.uint8), weight_scale=zeros(2, torch.uint8)), "", "MXFP4"),
        (dict(weight=zeros(32, torch.uint8), weight_scale=SCALE), "", "fp4 with the scales"),
        (dict(weight_packed=zeros(6, torch.int32), weight_scale=SCALE), "", r"int32 \[8, 6\]"),
        (dict(weight_packed=zeros(8, torch.int32), weight_g_idx=SCALE), "", "activation order"),
    ],
)
def test_an_unknown_format_is_refused_by_name(tensors, method, named):
    with pytest.raises(rdk.RdkError, match=named):
        stored_weight(tensors, 64, torch.float32, {"quant_method": method})


@pytest.mark.parametrize("name", ["fp8 by block", "nvfp4", "int4 with zeros"])
def test_every_head_is_what_it_is_on_the_unpacked_weight(name):
    weight, hot, weaker = (
        packed(WEIGHT, name).read(torch.float32),
        torch.arange(0, 900, 3),
        torch.rand(1000),
    )
    makers = [
        FullHead,
        lambda output: PrunedHead(output, hot),
        lambda output: PriorHead(output, hot, weaker),
        lambda output: MeanRowHead(output, hot, weaker),
        lambda output: SketchHead(output, quick_fit(output, HIDDEN)),
    ]
    for make in makers:
        ours, plain = make(OutputLayer.of(weight)), make(OutputLayer.of(weight.dense()))
        torch.testing.assert_close(
            ours.probs(HIDDEN[:9]), plain.probs(HIDDEN[:9]), atol=1e-4, rtol=0
        )
        assert ours.bytes_per_step < plain.bytes_per_step


def test_rows_are_restored_from_a_quantised_target():
    ids = torch.arange(0, 1000, 2)
    own, theirs = (
        packed(*x).read(torch.float32) for x in ((WEIGHT[ids], "int8"), (WEIGHT, "nvfp4"))
    )

    def drafts(own, theirs):
        output = OutputLayer(own, 1000, ids, target=OutputLayer.of(theirs))
        return top_tokens(from_weights("restored", output), HIDDEN)

    ours = drafts(own, theirs)
    assert (ours == drafts(own.dense(), theirs.dense())).float().mean() > 0.99 and (ours % 2).any()


def test_no_more_than_a_chunk_is_ever_unpacked(monkeypatch):
    weight, sizes, dense = (
        packed(random_problem(20_000, 32)[0], "int4").read(torch.float32),
        [],
        Quantised.dense,
    )
    monkeypatch.setattr(Quantised, "dense", lambda self: sizes.append(len(self)) or dense(self))
    head = from_weights("sketch", OutputLayer.of(weight))
    head.topk(torch.randn(8, 32), 1), head.output.logits(torch.randn(8, 32))
    assert 0 < max(sizes) <= 4096


def test_ranks_join_their_rows_still_packed():
    weight = packed(WEIGHT, "int4 with zeros").read(torch.float32)
    shard = Shard(0, 1500, lambda part: torch.cat([part, part], -1))
    whole = OutputLayer(weight, 1500, shard=shard).whole().weight
    assert torch.equal(whole.dense(), weight.dense().repeat(2, 1)[:1500])


def test_a_users_head_is_refused_one():
    class Mine(rdk.Head):
        bytes_per_step = distribution = None

    with pytest.raises(rdk.RdkError, match="head of your own"):
        make_head(Mine, OutputLayer.of(packed(WEIGHT, "int8").read(torch.float32)), None)
