"""Loading a target and its drafter, of whatever kind that is."""

import hashlib
import pkgutil
import re
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from rdk.drafters.drafter import BlockDrafter, Drafter, needs_an_engine
from rdk.drafters.kinds import KINDS, MTP
from rdk.errors import RdkError
from rdk.models.causal import CausalLM
from rdk.models.checkpoint import Checkpoint
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource, loading
from rdk.store.manifest import Serving

# Gemma 4's MTP layers come apart from their target, and read its KV cache.
_ASSISTANT = re.compile(r"Gemma4\w*AssistantForCausalLM")


@dataclass(frozen=True)
class Pair:
    target: CausalLM
    drafter: Drafter | None = None
    kind: str | None = None

    @property
    def block(self) -> str | None:
        """The shape of the drafts, if the drafter has one of its own."""
        return str(self.drafter.shape) if isinstance(self.drafter, BlockDrafter) else None

    @property
    def serving(self) -> Serving:
        return replace(self.target.source.serving, tree=self.block)

    def digest(self) -> str:
        """Of what decides the models' states: their weights and configs, but not their names."""
        digest = hashlib.sha256(
            repr((self.target.taps, self.target.device.type, self.block)).encode()
        )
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


def load_pair(model: ModelSource, draft: str | None, options: LoadOptions) -> Pair:
    if draft is None:
        return Pair(CausalLM(model, options))
    kind, drafter_class = recognise(checkpoint := Checkpoint(draft))
    if drafter_class is None:
        raise needs_an_engine(draft, "reads the target's own KV cache")
    drafter_class.check(checkpoint, model)
    target = CausalLM(model, options)
    with loading("layers", draft):
        drafter = drafter_class(checkpoint, target)
    target.taps = drafter.taps
    return Pair(target, drafter, kind)


def recognise(checkpoint: Checkpoint) -> tuple[str, type[Drafter] | None]:
    """Its kind, and that kind's class unless only an engine can run it."""
    if _ASSISTANT.fullmatch(checkpoint.architecture):
        return MTP, None
    runnable = {name: kind.where for name, kind in KINDS.items() if kind.where}
    for name, where in runnable.items():
        if (drafter_class := pkgutil.resolve_name(f"rdk.drafters.{where}")).recognises(checkpoint):
            return name, drafter_class
    what = checkpoint.architecture
    raise RdkError(f"{checkpoint.name} is a {what}, and RDK runs only {', '.join(runnable)}")
