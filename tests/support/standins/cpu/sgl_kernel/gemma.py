"""Gemma 4's fused norms."""

import torch.nn.functional as F
from hollow import refuser


def gemma_qkv_rmsnorm_cpu(query, key, value, query_weight, key_weight, *, head_dim, eps, **_):
    for heads, weight in ((query, query_weight), (key, key_weight), (value, None)):
        if heads is not None:
            heads = heads.unflatten(1, (-1, head_dim))
            heads.copy_(F.rms_norm(heads, [head_dim], weight, eps))


def gemma_rmsnorm_residual_scalar_cpu(values, weight, residual, scalar, eps):
    return (F.rms_norm(values, weight.shape, weight, eps) + residual) * scalar


# Looked up as the model is imported. With no experts among its layers, none is called.
for _name in (
    "gemma_dual_rmsnorm_residual_scalar_cpu",
    "gemma4_fused_routing_cpu",
    "gemma_routing_post_topk_cpu",
):
    globals()[_name] = refuser(__name__)(_name)
