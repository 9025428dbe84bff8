import json

import pytest
import torch

from rdk import RdkError, TreeShape
from rdk.decode.tree import build_tree


def test_sglangs_case(outside_data):
    case = json.loads((outside_data / "draft_tree_case.json").read_text())
    given, expected = case["inputs"], case["expected"]
    scores, tokens, parents = (
        [torch.tensor(step) for step in given[name]] for name in ("scores", "tokens", "parents")
    )
    expanded = [parents[0][:, 1:], *parents[1:-1]]
    roots, lengths = torch.tensor(given["verified_id"]), torch.tensor(given["seq_lens"])
    tree = build_tree(roots, lengths, scores, tokens, expanded, given["num_draft_tokens"])
    assert tree.tokens.flatten().tolist() == expected["draft_tokens"]
    assert tree.positions.flatten().tolist() == expected["positions"]
    rows = torch.arange(tree.tokens.numel()).view_as(tree.tokens)
    assert rows.tolist() == expected["retrieve_index"]
    assert tree.next_token.tolist() == expected["retrieve_next_token"]
    assert tree.next_sibling.tolist() == expected["retrieve_next_sibling"]
    for path in expected["paths"]:
        path = [node for node in path if node >= 0]
        batch, leaf = divmod(path[-1], 8)
        assert rows[batch][tree.mask[batch, leaf]].tolist() == path


def test_a_child_as_likely_as_its_parent_never_displaces_it():
    scores = [torch.tensor([[0.0, 1]]), torch.tensor([[1.0, 0, 0, 0]])]
    tokens = [torch.tensor([[10, 11]]), torch.tensor([[20, 21, 22, 23]])]
    tree = build_tree(
        torch.tensor([9]), torch.tensor([4]), scores, tokens, [torch.tensor([[1, 0]])], 4
    )
    assert tree.tokens.tolist() == [[9, 10, 11, 20]]
    assert tree.positions.tolist() == [[4, 5, 5, 6]]
    assert tree.mask[0].int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]
    assert (tree.next_token.tolist(), tree.next_sibling.tolist()) == (
        [[1, -1, 3, -1]],
        [[-1, 2, -1, -1]],
    )


@pytest.mark.parametrize("shape", ["0/1/1", "3/1/5", "3/1/3", "2/2/8", "5-8", ""])
def test_impossible_shapes(shape):
    with pytest.raises(RdkError, match=r"draft|shape"):
        TreeShape.parse(shape, "EAGLE")
