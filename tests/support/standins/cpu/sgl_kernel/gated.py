"""Qwen3.5's gated attention."""

import torch.nn.functional as F
from hollow import refuser


def fused_sigmoid_mul_cpu(values, gate):
    values.mul_(gate.reshape(values.shape).sigmoid())


def fused_qk_gemma_rmsnorm_with_gate_cpu(query_gate, key, query_weight, key_weight, eps, width, _):
    def normed(heads, weight):
        return F.rms_norm(heads.float(), [width], 1 + weight.float(), eps).to(heads.dtype)

    query, gate = query_gate.unflatten(1, (-1, 2, width)).unbind(2)
    key = key.unflatten(1, (-1, width))
    return normed(query, query_weight), normed(key, key_weight), gate.contiguous()


# Looked up as the model is imported. With no linear attention among its layers, none is called.
for _name in (
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "fused_sigmoid_gating_delta_rule_update_cpu",
    "fused_gdn_gating_cpu",
):
    globals()[_name] = refuser(__name__)(_name)
