"""The CPU engine verifies drafts with a stand-in of ours. It must do what SGLang's kernel does."""

import runpy

import pytest
import torch

from rdk.decode.tree import build_tree
from tests.support.engine import STANDINS

pytestmark = [
    pytest.mark.sglang,
    pytest.mark.skipif(torch.cuda.is_available(), reason="for the CPU"),
]


def test_the_greedy_verifier_equals_sglangs_triton_kernel():
    kernels = pytest.importorskip("sglang.kernels.ops.speculative.spec_tree")
    stand_in = runpy.run_path(STANDINS / "cpu/sgl_kernel/tree.py")["verify_tree_greedy_cpu"]
    torch.manual_seed(0)
    scores = [torch.rand(40, 2), 0.3 * torch.rand(40, 4), 0.05 * torch.rand(40, 4)]
    tokens = [torch.rand(40, n, 3).argsort(2)[..., :2].flatten(1) for n in (1, 2, 2)]
    expanded = [torch.arange(2).expand(40, 2), torch.tensor([2, 5]).expand(40, 2)]
    tree = build_tree(torch.zeros(40).long(), torch.ones(40).long(), scores, tokens, expanded, 11)
    wanted = torch.randint(3, (40, 11))

    def verified(verify):
        out = [torch.full(shape, -1, dtype=torch.int32) for shape in ([440], [40, 4], [40])]
        rows = torch.arange(tree.tokens.numel()).view_as(tree.tokens)
        verify(*out, tree.tokens, rows, tree.next_token, tree.next_sibling, wanted)
        return out

    ours, theirs = verified(stand_in), verified(kernels.verify_tree_greedy_triton)
    assert set(ours[2].tolist()) == {0, 1, 2, 3}
    torch.testing.assert_close(ours, theirs)
