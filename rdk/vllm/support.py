"""Which pairs vLLM serves with RDK's head, as far as their configs tell."""

from rdk.drafters.kinds import DFLASH, MTP, SMALL, TreeShape
from rdk.drafters.outline import Outline, mtp_layers
from rdk.errors import RdkError

# How the model types begin whose MTP layer vLLM 0.35.0 loads.
WITH_MTP = (
    *("bailing_hybrid", "deepseek_v3", "deepseek_v4", "dots3_note", "ernie4_5_moe", "exaone4_5"),
    *("exaone_moe", "glm4_moe", "glm5_next", "glm_moe_dsa", "glm_ocr", "hy_v3", "hy_v4"),
    *("intern_s2", "interns2", "kimi_k3", "longcat_flash", "mimo", "minimax_m3", "nemotron4"),
    *("nemotron_h", "pangu_ultra_moe", "qwen3_5", "qwen3_next", "qwen4_exp", "step3p5", "step3p7"),
    "step5",
)
_DRAFTERS = {
    "EAGLE": ("Llama", "Mistral", "MiniCPM", "Cohere", "DeepSeekMTP"),
    "EAGLE3": ("Llama", "Qwen3For", "Qwen2_5vl", "Qwen3vl", "DeepseekV", "MiniMaxM2"),
    DFLASH: ("DFlashDraft", "DFlash2Draft", "DFlashLaguna"),
}


def served_shape(pair: Outline, shape: TreeShape) -> TreeShape:
    """The nearest to `shape` that it drafts. If there is none, the error says why."""
    draft, target = pair.draft, pair.target
    if pair.is_assistant:
        raise RdkError("RDK does not run in its speculator for Gemma 4's assistant")
    if pair.kind == MTP and not target.model_type.startswith(WITH_MTP):
        raise RdkError(f"it has no MTP class for {target.architecture}")
    family = draft.architecture.removeprefix("Eagle3").removeprefix("Eagle")
    is_converted = "speculators_model_type" in draft.fields  # to a class of vLLM's own
    if not (is_converted or family.startswith(_DRAFTERS.get(pair.kind, ""))):
        raise RdkError(f"it has no {pair.kind} class for {draft.architecture}")
    if pair.kind == MTP and mtp_layers(target) > 1 and not target.model_type.startswith("mimo_v2"):
        return TreeShape(1, 1, 2)  # more steps take a speculator in which RDK does not run
    return chain_for(shape)


def chain_for(shape: TreeShape) -> TreeShape:
    """vLLM drafts no trees."""
    return shape if shape.topk == 1 else TreeShape.usual_for(SMALL)
