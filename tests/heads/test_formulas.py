"""Each head on a case worked out by hand, and by its properties."""

import math
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rdk
from rdk.heads.affinity import AffinityHead, LinearAffinityHead
from rdk.heads.full import FullHead
from rdk.heads.prior import MeanRowHead, PriorHead
from rdk.heads.pruned import PrunedHead
from rdk.heads.registry import HEADS
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.kernels import reference
from rdk.kernels.operands import DEPTH, HOT_LEAD, SOFTNESS, Sketch, pack
from rdk.logit_transform import LogitTransform
from rdk.output_layer import OutputLayer
from rdk.stats.covariance import Covariances
from tests.support.decoding import decoder_for

# At this state the four tokens' exponentiated logits are 2, 1, 6 and 9.
WEIGHT, STATE = OutputLayer.of(torch.tensor([[2.0], [1], [6], [9]]).log()), torch.ones(1)
HOT, WEAKER = torch.tensor([2, 0]), torch.tensor([0.4, 0.3, 0.2, 0.1])
# Token 0 keeps 3/4 and gives 1/4 to token 1. Token 2 shares evenly with token 3.
COVARIANCES = Covariances(
    torch.tensor([0, 0, 1, 2, 2]),
    torch.tensor([0, 1, 1, 2, 3]),
    torch.tensor([2 * math.log(3), 0, 9, 5, 5]).double(),
)
THETA = 0.4 / 4 + 0.2 * 3 / 4


@pytest.mark.parametrize(
    ("head", "mass"),
    [
        (FullHead(WEIGHT), [2, 1, 6, 9]),
        (PrunedHead(WEIGHT, HOT), [2, 0, 6, 0]),
        (PriorHead(WEIGHT, HOT, WEAKER), [2, 7.5, 6, 2.5]),  # a cold mass of 10, shared 3 to 1
        (MeanRowHead(WEIGHT, HOT, WEAKER), [2, 4.5, 6, 1.5]),  # of 2 * sqrt(1 * 9)
        (AffinityHead(WEIGHT, HOT, (COVARIANCES, 2)), [1.5, 0.5, 3, 3]),
        (
            LinearAffinityHead(WEIGHT, HOT, WEAKER),
            [
                (1 + 0.4 * THETA) / 4.4,
                0.3 * THETA / 4.3,
                (3 + 0.2 * THETA) / 4.2,
                0.1 * THETA / 4.1,
            ],
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_by_hand(head, mass):
    assert head.probs(STATE).tolist() == pytest.approx([x / sum(mass) for x in mass], rel=1e-5)


def test_the_sketch_by_hand():
    """With z = 1 in one column, an estimate is level * scale + bias: 9, 3, -1, 2, -3 and 4."""
    levels = torch.ones(7, 64).index_copy_(
        1, torch.tensor([0]), torch.tensor([[1.0, 3, 3, -1, 1, -3, -1]]).T
    )
    scale, bias = torch.tensor([[1.0, 3, 1, 1, 2, 1, 1], [0, 0, 0, 0, 0, 0, 5]]).bfloat16()
    projection, zero = torch.eye(64, 1).bfloat16(), torch.zeros(())
    fitted = dict(length=zero, centre=torch.zeros(1), level=zero, error=zero)
    sketch = Sketch(projection, zero + 1, torch.zeros(64), pack(levels), scale, bias, **fitted)
    head = SketchHead(
        OutputLayer.of(torch.arange(1.0, 8)[:, None].log()),
        FittedSketch(sketch, torch.tensor([0]), 4),
    )
    assert head.probs(STATE).tolist() == pytest.approx([x / 18 for x in (1, 2, 3, 0, 5, 0, 7)])
    assert head.bytes_per_step == 7 * (16 + 4) + 2 * (64 + 1 + 4) + 4 * 64 + 8


def test_scale_and_soft_cap():
    head = PrunedHead(replace(WEIGHT, transform=LogitTransform(scale=2, cap=3)), HOT)
    mass = [math.exp(3 * math.tanh(2 * math.log(x) / 3)) for x in (6, 2)]
    assert head.topk(STATE, 2)[0].tolist() == pytest.approx([x / sum(mass) for x in mass])


@pytest.fixture
def loaded(bundles):
    bundle = bundles("eagle")
    weight = decoder_for(bundle.path).drafter.output.weight
    states = torch.randn(2, 5, 128, generator=torch.Generator().manual_seed(0))
    return lambda name, **options: rdk.load_head(bundle, weight, name, **options), states


@pytest.mark.parametrize("name", [name for name in HEADS if name != "restored"])
def test_sums_to_one_and_topk_is_the_top_of_probs(loaded, name):
    head, states = loaded[0](name), loaded[1]
    probs = head.probs(states)
    torch.testing.assert_close(probs.sum(-1), torch.ones(2, 5))
    for k in (1, 8, 4096):
        values, ids = head.topk(states, k)
        torch.testing.assert_close(values, probs.topk(k).values)
        torch.testing.assert_close(values, probs.gather(-1, ids))
        assert all(len(set(row)) == k for row in ids.flatten(0, 1).tolist())
    with pytest.raises(rdk.RdkError, match="width 128"):
        head.probs(torch.ones(3))


@pytest.mark.parametrize("name", ["pruned", "prior", "mean-row", "affinity-linear"])
def test_with_nothing_pruned_it_is_the_full_head(loaded, name):
    load, states = loaded
    whole = load(name, token_map=list(reversed(range(4096))))
    torch.testing.assert_close(
        whole.probs(states), load("full").probs(states), atol=1e-5, rtol=1e-4
    )


def test_the_head_in_the_docs_works(bundles, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "heads.md").read_text()
    (tmp_path / "my_head.py").write_text(
        re.search(r"```python\n(# my_head.*?)```", page, re.DOTALL)[1]
    )
    comparison = rdk.compare(
        bundles("eagle"),
        heads=[str(tmp_path / "my_head.py")],
        limit=4,
        max_new_tokens=16,
        device="cpu",
    )
    row = comparison.results[1]
    assert (row.head, comparison.cost(row)) == ("my_head", 0.5)
    assert 0 < row.figures["retention"].value < 100


def test_the_bar_by_hand():
    """Two rivals at 10, the hot one by its lead, raise the bar by log 2 of the softness."""
    sketch, winners = SimpleNamespace(error=torch.tensor(2.0)), torch.tensor([[10.0, -90.0]])
    bar = reference.bars(sketch, winners, torch.tensor([[10 - 2 * HOT_LEAD]]))
    assert bar.item() == pytest.approx(10 + 2 * SOFTNESS * math.log(2) - 2 * DEPTH)
    assert reference.bars(SimpleNamespace(error=torch.zeros(())), winners, winners[:, :1]) < -1e30
