"""The boosted head, in a file whose import has multi-layer EAGLE capture all steps as one graph.

SGLang does so by default with FlashAttention, which can plan all steps' attention ahead. Triton's
back end cannot, so here each step plans as it would for a graph of its own.
"""

from unittest.mock import patch

from sglang.srt.speculative import multi_layer_eagle_draft_extend_cuda_graph_runner as graphs
from sglang.srt.speculative import multi_layer_eagle_worker_v2 as worker

from rdk.heads.boosted import boosted_head

_PerStep = graphs.MultiLayerEagleMultiStepDraftExtendCudaGraphRunner


class _OneGraph(graphs.OneGraphMultiLayerEagleMultiStepDraftExtendCudaGraphRunner):
    def replay(self, step):
        for runner in self.runners if step == 0 else ():
            with patch.object(runner, "_replay_graph"):
                _PerStep.replay(self, runner.step)
        return super().replay(step)


worker.MultiLayerEagleMultiStepDraftExtendCudaGraphRunner = _OneGraph


class Head(boosted_head.BoostedHead):
    pass
