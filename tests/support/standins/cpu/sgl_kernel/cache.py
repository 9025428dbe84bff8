"""Bookkeeping of cache slots. `table[request]` lists a request's slots."""

import ctypes

import torch


def _fill(out, values):
    out.view(-1)[: len(values)] = values


def assign_extend_cache_locs_cpu(requests, table, starts, ends, out, _):
    spans = zip(requests, starts, ends, strict=True)
    _fill(out, torch.cat([table[request, start:end] for request, start, end in spans]))


def assign_draft_cache_locs_contiguous_cpu(requests, table, lengths, out, pool, topk, steps):
    assign_extend_cache_locs_cpu(requests, table, lengths, lengths + topk * steps, out, pool)


def assign_req_to_token_pool_cpu(requests, table, starts, ends, slots, _):
    for request, start, end in zip(requests, starts, ends, strict=True):
        table[request, start:end], slots = slots[: end - start], slots[end - start :]


def build_draft_decode_metadata_cpu(table, requests, lengths, topk, steps, _):
    """A row for each branch: the request's slots, then the branch's own."""
    branches = table[requests][:, None].repeat(1, topk, 1)
    for rows, request, length in zip(branches, requests, lengths, strict=True):
        own = table[request, length : length + topk * steps]
        rows[:, length : length + steps] = own.view(topk, steps)
    return branches.flatten(0, 1)


def fill_accept_out_cache_loc_cpu(accepted, slots, out):
    _fill(out, slots[accepted[accepted >= 0].long()])


def copy_all_layer_kv_cache_cpu(addresses, row_bytes, targets, sources):
    for address, size in zip(addresses.tolist(), row_bytes.tolist(), strict=True):
        # All reads come first, because a target may be another row's source.
        rows = [ctypes.string_at(address + slot * size, size) for slot in sources.tolist()]
        for slot, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + slot * size, row, size)
