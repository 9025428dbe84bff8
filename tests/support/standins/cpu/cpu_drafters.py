"""An SGLang plugin that lets its CPU engine start the workers that were written for GPUs.

They draft and verify by their own eager paths. Only checks and calls about the device give way.
"""

from functools import partial
from unittest.mock import patch

import torch


def register():
    from sglang.srt.arg_groups import choices, speculative_hook
    from sglang.srt.speculative.dflash_info import DFlashVerifyInput

    for name in ("_handle_dflash", "_handle_frozen_kv_mtp"):
        setattr(speculative_hook, name, partial(_on_the_cpu, getattr(speculative_hook, name)))
    choices.add_draft_attention_backend_choices(["intel_amx"])
    torch.cuda.synchronize = torch.Tensor.record_stream = _yes
    DFlashVerifyInput.tree_topk = 1  # the CPU's attention asks whether a draft is a chain
    _frozen_kv()


def _yes(*_):
    return True


def _on_the_cpu(handle, server_args):
    from sglang.srt.arg_groups import speculative_hook

    speculative_hook._disable_overlap_schedule_for_cpu(server_args)
    with patch.multiple(
        speculative_hook.current_platform,
        is_out_of_tree=_yes,
        supports_speculative_algorithm=_yes,
        supports_speculative_draft_attention_backend=_yes,
    ):
        handle(server_args)


def _frozen_kv():
    from sglang.srt.speculative import eagle_utils
    from sglang.srt.speculative import frozen_kv_mtp_worker_v2 as module

    outer, inner = module.FrozenKVMTPWorkerV2, module.FrozenKVMTPDraftWorker
    # The CPU engine cannot overlap, and its loop passes an argument that this worker lacks.
    generate = outer.forward_batch_generation
    outer.forward_batch_generation = lambda worker, batch, **_: generate(worker, batch)
    # A tree's branches all read the target's cache, which any attention back end can do.
    inner._init_draft_attn_backend = lambda worker: worker.draft_runner.attn_backend
    module.build_tree_kernel_efficient = partial(
        module.build_tree_kernel_efficient, tree_mask_mode=eagle_utils.default_tree_mask_mode()
    )
