"""Attention over SGLang's paged cache. `table[request]` lists a request's cache slots."""

import torch
import torch.nn.functional as F


def _attend(query, keys, values, slots, mask, scale):
    heads_first = [
        x.transpose(0, 1)[None] for x in (query, keys[slots.long()], values[slots.long()])
    ]
    out = F.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def _require_plain(cap, cross, sinks):
    if cap or cross or sinks is not None:
        raise NotImplementedError("the stand-in has no soft cap, cross attention or sinks")


def extend_attention_cpu(*args):
    query, _, _, out, keys, values, _, _, table, requests, lengths, news, starts = args[:13]
    _, scale, cap, cross, window, _, sinks, tree_mask, is_causal = args[13:]
    _require_plain(cap, cross, sinks)
    rows = torch.stack([x.long() for x in (requests, lengths, news, starts)], 1).tolist()
    for i, (request, length, new, start) in enumerate(rows):
        mask = torch.ones(new, length, dtype=torch.bool)
        mask = mask.tril(length - new) if is_causal else mask
        mask = mask.triu(length - new - window + 1) if window > 0 else mask
        if tree_mask is not None:
            mask[:, -new:] = tree_mask.flatten()[i * new**2 :][: new**2].view(new, new)
        span = slice(start, start + new)
        out[span] = _attend(query[span], keys, values, table[request, :length], mask, scale)


def decode_attention_cpu(*args):
    query, keys, values, _, _, out, key, value, slots, _, table, requests, lengths = args[:13]
    scale, cap, cross, window, _, sinks = args[13:]
    _require_plain(cap, cross, sinks)
    if key is not None:  # else the layer reads another's cache
        for cache, new in ((keys, key), (values, value)):
            cache[slots.long()] = new.view(-1, *cache.shape[1:])
    for i, (request, length) in enumerate(zip(requests, lengths, strict=True)):
        seen = table[request, max(length - window, 0) if window > 0 else 0 : length]
        out[i] = _attend(query[i, None], keys, values, seen, None, scale)[0]
