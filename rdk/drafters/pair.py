"""Loading a target and its drafter, of whatever kind that is."""

import hashlib
import pkgutil
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rdk.drafters.drafter import Drafter
from rdk.drafters.kinds import KINDS
from rdk.errors import RdkError
from rdk.models.causal import CausalLM
from rdk.models.checkpoint import Checkpoint
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource


@dataclass(frozen=True)
class Pair:
    target: CausalLM
    drafter: Drafter | None = None
    kind: str | None = None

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


def load_pair(model: ModelSource, draft: str | None, options: LoadOptions) -> Pair:
    if draft is None:
        return Pair(CausalLM(model, options))
    kind, drafter_class = recognise(checkpoint := Checkpoint(draft))
    drafter_class.check(checkpoint, model)
    drafter = drafter_class(checkpoint, target := CausalLM(model, options))
    target.taps = drafter.taps
    return Pair(target, drafter, kind)


def recognise(checkpoint: Checkpoint) -> tuple[str, type[Drafter]]:
    runnable = {name: kind.where for name, kind in KINDS.items() if kind.where}
    for name, where in runnable.items():
        if (drafter_class := pkgutil.resolve_name(f"rdk.drafters.{where}")).recognises(checkpoint):
            return name, drafter_class
    what = "DFlash drafter" if "dflash_config" in checkpoint.config else checkpoint.architecture
    raise RdkError(f"{checkpoint.name} is a {what}, and RDK runs only {', '.join(runnable)}")
