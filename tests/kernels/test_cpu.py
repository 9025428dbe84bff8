"""The torch path at a size where a CPU takes its shortcuts."""

import platform

import pytest
import torch

from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.sketch_head import SketchHead, operands_of
from rdk.kernels import levels
from rdk.output_layer import OutputLayer
from tests.support.sketches import fitted, random_problem

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86")


@pytest.fixture(scope="module")
def problem():
    weight, hidden = random_problem(8192, 256)
    fits = [
        FittedSketch(fitted(weight, states, 192), torch.arange(start, start + 64), 256)
        for start, states in ((0, hidden), (9, hidden[:300] + 1))
    ]
    return OutputLayer.of(weight), hidden[-70:], fits


def test_both_forms_of_the_levels_give_the_same_estimates():
    torch.manual_seed(0)
    values = (2 * torch.randint(4, (256, 320)) - 3).char()
    scale, bias = (torch.rand(256) / 300).bfloat16(), torch.randn(256).bfloat16()
    z = torch.randint(-127, 128, (5, 320)).float()
    expected = z @ values.float().T * scale + bias
    for form in (levels.Levels, levels.Int8Levels):
        found = form(values, scale, bias).estimates(z)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_logits_are_exact_before_and_after_a_refit(problem):
    output, hidden, (first, second) = problem
    head, exact = SketchHead(output, second), hidden @ output.weight.T
    assert isinstance(head.step._levels, levels.Int8Levels)
    head.score(hidden)
    head.take(output, first, operands_of(output, first).tensors())
    logits, ids = head.score(hidden, top_only=True)
    assert torch.equal(ids, SketchHead(output, first).score(hidden, top_only=True)[1])
    scored = logits.isfinite()
    assert 0 < scored[:, 64:].float().mean() < 0.8
    torch.testing.assert_close(logits[scored], exact.gather(1, ids)[scored], atol=1e-4, rtol=1e-4)
    assert torch.equal(head.argmax(hidden), exact.argmax(1))
    assert head.argmax(hidden[:0]).shape == (0,)
