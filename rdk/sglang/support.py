"""Which pairs SGLang serves with RDK's head, as far as their configs tell."""

from rdk.drafters.kinds import DFLASH, MTP, TreeShape
from rdk.drafters.outline import Outline
from rdk.errors import RdkError

# How the architectures begin whose MTP layer SGLang 1.0.1 loads.
WITH_MTP = (
    *("BailingMoe", "DeepseekV3", "DeepseekV4", "Dots3", "Ernie4_5_Moe", "ExaoneMoE", "ExaoneMoe"),
    *("GigaChat35", "GigaChat4", "Glm4Moe", "Glm5Next", "GlmMoeDsa", "GlmOcr", "HYV3", "HYV4"),
    *("InternS2", "LongcatFlash", "MiMo", "Nemotron4", "NemotronH", "Qwen3Moe", "Qwen3Next"),
    *("Qwen3_5", "Qwen4Exp", "Step3p5", "Step3p7", "Xing4_0"),
)
_EAGLES = ("Llama", "Qwen2For", "Qwen3For", "Eagle3Llama", "Eagle3DeepseekV2", "Mistral")
_OWN_WAYS = ("domino", "lilicorr", "dmtp")  # variants of DFlash


def served_shape(pair: Outline, shape: TreeShape) -> TreeShape:
    """The nearest to `shape` that it drafts. If there is none, the error says why."""
    draft, target = pair.draft, pair.target
    if "speculators_model_type" in draft.fields:
        raise RdkError("it does not load speculators' layout")
    if pair.is_assistant and draft.fields.get("use_ordered_embeddings"):
        raise RdkError("this assistant scores only what its centroids choose: it has no full head")
    if pair.kind == MTP and not (pair.is_assistant or target.architecture.startswith(WITH_MTP)):
        raise RdkError(f"it has no MTP class for {target.architecture}")
    if pair.kind.startswith("EAGLE") and not draft.architecture.startswith(_EAGLES):
        raise RdkError(f"it has no {pair.kind} class for {draft.architecture}")
    said = f"{draft.architecture} {draft.fields.get('dflash_config')}".lower()
    if pair.kind == DFLASH and any(name in said for name in _OWN_WAYS):
        raise RdkError("this variant of DFlash applies the head in a way of its own")
    if pair.kind == MTP and target.architecture.startswith("Step3p"):
        return TreeShape(1, 1, 2)  # each further step has a head of its own
    return shape
