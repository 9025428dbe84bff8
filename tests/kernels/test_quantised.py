"""The kernels that read quantised rows, against the torch reference."""

import pytest
import torch

from experiments.formats import FORMATS, packed
from rdk.kernels import fused, reference
from rdk.kernels.operands import Restored, arrange
from tests.support.sketches import fitted, random_problem

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Triton's interpreter does not round to bfloat16 as a GPU does.
CASES = [(300, 160, torch.float16)] + [(9000, 2560, torch.bfloat16)] * (DEVICE == "cuda")


@pytest.mark.parametrize(("size", "dim", "dtype"), CASES, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_every_logit_is_that_of_the_unpacked_row(name, size, dim, dtype):
    plain, hidden = random_problem(size, dim)
    weight, hidden = packed(plain, name).read(dtype).to(DEVICE), hidden.to(DEVICE, dtype)
    exact = hidden[:20].double() @ weight.dense().double().T
    close = dict(atol=1e-3, rtol=1e-4, check_dtype=False)
    for rows in (3, 20):
        torch.testing.assert_close(fused.product(hidden[:rows], weight), exact[:rows], **close)

    sketch = fitted(weight, hidden, 64)
    operands = arrange(sketch, weight, torch.arange(5, 40, 2), 16)
    logits, ids = fused.Step(operands).score(hidden[:3])
    torch.testing.assert_close(logits, exact[:3].gather(1, ids), **close)
    assert (ids == reference.Step(operands).score(hidden[:3])[1]).float().mean() > 0.9


@pytest.mark.parametrize(("own", "theirs"), [(None, "nvfp4"), ("int4", "fp8 by row")])
def test_restored_rows_come_from_a_target_of_any_format(own, theirs):
    torch.manual_seed(0)
    plain, hidden = (x.to(DEVICE, torch.float16) for x in random_problem(400, 64))
    target, bridge = packed(plain.cpu(), theirs).read(torch.float16).to(DEVICE), torch.eye(65, 64)
    weight = packed(plain[:100].cpu(), own).read(torch.float16).to(DEVICE) if own else plain[:100]
    restored = Restored(target, 0, bridge, torch.tensor(0.5, device=DEVICE))
    operands = arrange(fitted(plain, hidden, 64), weight, torch.arange(8), 16, restored=restored)
    logits, ids = fused.Step(operands).score(hidden[:3])
    both = [hidden[:3].float() @ rows.float().T for rows in (weight, target[100:])]
    exact = torch.cat([both[0], both[1] + 0.5], 1)
    torch.testing.assert_close(logits, exact.gather(1, ids), atol=1e-3, rtol=1e-4)
    assert (ids >= 100).any() and (ids[:, 8:] < 100).any()
