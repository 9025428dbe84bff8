"""Building the draft tree, and verifying it greedily."""

import torch

_MASK_OF_DRAFTS_ONLY = 1


def build_tree_kernel_efficient_cpu(*args):
    expanded, selected, lengths, masks, positions, index, child, sibling, topk, _, size, mode = args
    if int(mode) != _MASK_OF_DRAFTS_ONLY:
        raise NotImplementedError(f"tree mask mode {mode}")
    child.fill_(-1)
    sibling.fill_(-1)
    for b, length in enumerate(lengths.tolist()):
        nodes = selected[b, : size - 1].tolist()
        mask = torch.eye(size, dtype=torch.bool)
        parents = [nodes.index(expanded[b, n // topk]) + 1 if n >= topk else 0 for n in nodes]
        for node, parent in enumerate(parents, 1):
            mask[node] |= mask[parent]
        for node, parent in reversed(list(enumerate(parents, 1))):
            sibling[b, node] = child[b, parent]
            child[b, parent] = node
        masks.view(-1)[b * size**2 :][: size**2] = mask.flatten()
        positions[b * size :][:size] = length + mask.sum(1) - 1
        index[b] = b * size + torch.arange(size)


def verify_tree_greedy_cpu(
    predicts,
    accept_index,
    accept_token_num,
    candidates,
    retrive_index,
    retrive_next_token,
    retrive_next_sibling,
    target_predict,
):
    for b, tokens in enumerate(candidates):
        node = 0
        for depth in range(accept_index.shape[1]):
            accept_index[b, depth] = at = retrive_index[b, node]
            accept_token_num[b] = depth
            predicts[at] = wanted = target_predict.flatten()[at]
            node = retrive_next_token[b, node]
            while node >= 0 and tokens[node] != wanted:
                node = retrive_next_sibling[b, node]
            if node < 0:
                break


def fill_bonus_tokens_cpu(tokens, lengths, out, stride):
    out.copy_(tokens.flatten()[stride * torch.arange(len(lengths)) + lengths - 1])


def rotate_input_ids_cpu(ids, starts, lengths, new, places):
    """Multi-layer EAGLE moves each request's tokens up by one, and puts in the latest draft."""
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        ids[start : start + length - 1] = ids[start + 1 : start + length].clone()
    ids[starts + lengths - 1 if places is None else places] = new.flatten().to(ids.dtype)
