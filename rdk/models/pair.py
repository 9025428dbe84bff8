"""Loading a target and its drafter, of whatever kind that is."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rdk.errors import RdkError
from rdk.models.causal import CausalLM
from rdk.models.checkpoint import read_config, read_tensors
from rdk.models.drafter import Drafter, SmallDrafter
from rdk.models.eagle import load_eagle
from rdk.models.loading import choose_device, choose_dtype, load_tokenizer
from rdk.models.vocabulary import Vocabulary, read_vocabulary


@dataclass(frozen=True)
class Pair:
    tokenizer: Any
    vocabulary: Vocabulary
    target: CausalLM
    drafter: Drafter | None


def load_pair(model: str, draft: str | None, device: str | None, dtype: str | None) -> Pair:
    """Checks what it can before it loads the target's weights."""
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    tokenizer = load_tokenizer(model)
    vocabulary = read_vocabulary(model, tokenizer)
    eagle = None if draft is None else _eagle_tensors(draft)
    if draft is not None and eagle is None:
        _check_same_tokens(model, vocabulary, draft)

    target = CausalLM(model, place, precision)
    drafter: Drafter | None = None
    if draft is not None and eagle is not None:
        drafter = load_eagle(draft, read_config(draft), eagle, target)
    elif draft is not None:
        drafter = SmallDrafter(target if draft == model else CausalLM(draft, place, precision))
    return Pair(tokenizer, vocabulary, target, drafter)


def _eagle_tensors(name: str) -> dict[str, Tensor] | None:
    """Many EAGLE configs name a plain architecture, so the weights of shallow models decide."""
    config = read_config(name)
    named = "eagle" in str(config.get("architectures")).lower()
    if not named and (config.get("num_hidden_layers") or 99) > 4:
        return None
    tensors = {key.replace("eagle_fc.", "fc."): value for key, value in read_tensors(name).items()}
    return tensors if named or "fc.weight" in tensors else None


def _check_same_tokens(model: str, vocabulary: Vocabulary, draft: str) -> None:
    theirs = read_vocabulary(draft, load_tokenizer(draft))
    if theirs.fingerprint != vocabulary.fingerprint:
        raise RdkError(f"{draft} cannot draft for {model}: their tokenizers differ")
    if theirs.size != vocabulary.size:
        raise RdkError(
            f"{draft} cannot draft for {model}: its vocab_size is {theirs.size:,}, "
            f"not {vocabulary.size:,}"
        )
