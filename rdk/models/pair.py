"""Loading a target and its drafter, of whatever kind that is."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rdk.errors import RdkError
from rdk.models.causal import CausalLM
from rdk.models.checkpoint import read_config, read_tensors
from rdk.models.drafter import Drafter, SmallDrafter
from rdk.models.eagle import load_eagle
from rdk.models.eagle3 import is_eagle3, load_eagle3
from rdk.models.loading import Loading, load_tokenizer
from rdk.models.vocabulary import Vocabulary, read_vocabulary


@dataclass(frozen=True)
class Pair:
    tokenizer: Any
    vocabulary: Vocabulary
    target: CausalLM
    drafter: Drafter | None

    def digest(self) -> str:
        """Of what decides the models' states: their weights and configs, but not their names."""
        digest = hashlib.sha256(repr((self.target.taps, self.target.device.type)).encode())
        for model in [self.target.model, *([self.drafter.body] if self.drafter else [])]:
            stack: Any = getattr(model, "body", model)
            config = stack.config.to_dict() | {"_name_or_path": None}
            digest.update(repr(sorted(config.items(), key=str)).encode())
            for parameter in model.parameters():
                digest.update(_checksums(parameter))
        return digest.hexdigest()


def _checksums(parameter: Tensor) -> bytes:
    """Sums of the bits by row and by column: exact, and as fast as the device reads."""
    if parameter.is_meta:  # offloaded by a device map
        return b""
    rows = torch.atleast_2d(parameter.data).flatten(1).contiguous()
    bits = rows.view(torch.int32 if rows[0].nbytes % 4 == 0 else torch.uint8)
    sums = [bits.sum(axis, dtype=torch.int32) for axis in (0, 1)]
    return torch.cat(sums).cpu().numpy().tobytes()


def load_pair(model: str, draft: str | None, options: Loading) -> Pair:
    """Checks what it can before it loads the target's weights."""
    trust = options.trust_remote_code
    tokenizer = load_tokenizer(model, trust)
    vocabulary = read_vocabulary(model, tokenizer, trust)
    eagle = None if draft is None else _eagle_tensors(draft)
    if draft is not None and eagle is None:
        theirs = read_vocabulary(draft, load_tokenizer(draft, trust), trust)
        _check_same_tokens(model, vocabulary, draft, theirs)

    target = CausalLM(model, options)
    drafter: Drafter | None = None
    if draft is not None and eagle is not None:
        load = load_eagle3 if is_eagle3(eagle) else load_eagle
        drafter = load(draft, read_config(draft), eagle, target)
    elif draft is not None:
        drafter = SmallDrafter(target if draft == model else CausalLM(draft, options))
    return Pair(tokenizer, vocabulary, target, drafter)


def algorithm_of(draft: str) -> str:
    """SGLang's name for this drafter's kind."""
    eagle = _eagle_tensors(draft)
    return "STANDALONE" if eagle is None else "EAGLE3" if is_eagle3(eagle) else "EAGLE"


def _eagle_tensors(name: str) -> dict[str, Tensor] | None:
    """Many EAGLE configs name a plain architecture, so the weights of shallow models decide."""
    config = read_config(name)
    named = "eagle" in str(config.get("architectures")).lower()
    if not named and (config.get("num_hidden_layers") or 99) > 4:
        return None
    tensors = {key.replace("eagle_fc.", "fc."): value for key, value in read_tensors(name).items()}
    return tensors if named or "fc.weight" in tensors else None


def _check_same_tokens(model: str, ours: Vocabulary, draft: str, theirs: Vocabulary) -> None:
    if theirs.fingerprint != ours.fingerprint:
        raise RdkError(f"{draft} cannot draft for {model}: their tokenizers differ")
    if theirs.size != ours.size:
        raise RdkError(
            f"{draft} cannot draft for {model}: "
            f"its vocab_size is {theirs.size:,}, not {ours.size:,}"
        )
