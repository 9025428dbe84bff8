"""Train an EAGLE or EAGLE-3 drafter for a small target on a GPU, and save it as they are published.

The drafter learns the target's next-token distribution three steps deep, so that it meets its own
states as it will when drafting. EAGLE also learns the target's states. EAGLE-3 gets a head of its
own, for the commonest quarter of the vocabulary.
"""

import json
import random
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from safetensors.torch import save_file
from torch import Tensor, nn

from experiments.common import SMOL_135M
from experiments.training_text import LENGTH, write_chats
from rdk.drafters.eagle import EagleNetwork, unroll
from rdk.drafters.eagle3 import Eagle3Network
from rdk.models.causal import CausalLM
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource

DEPTHS, RATE = 3, 3e-3


def cross_entropy(hidden: Tensor, head: Tensor, teacher: Tensor) -> Tensor:
    return -(teacher * F.linear(hidden, head).float().log_softmax(-1)).sum(-1).mean()


class Student(nn.Module):
    """It trains on inputs of unit size. `tensors` folds those scales into `fc`."""

    def __init__(self, target: CausalLM, chats: Tensor, three: bool) -> None:
        super().__init__()
        layers, (size, dim) = target.config.num_hidden_layers, target.head.weight.shape
        self.target, self.three = target, three
        self.config: dict[str, Any] = target.config.to_diff_dict() | {
            "architectures": ["LlamaForCausalLMEagle3" if three else "LlamaForCausalLMEagle"],
            "num_hidden_layers": 1,
            "intermediate_size": 4 * dim,
            "tie_word_embeddings": False,
        }
        target.taps = [2, layers // 2, layers - 3] if three else []
        sample = target.forward(chats[:: 1 + len(chats) // 64], use_cache=False).features[:, 8:]
        self.embed = target.model.get_input_embeddings().forward
        self.scale: Tensor | float
        if three:
            counts = chats.flatten().bincount(minlength=size)
            self.ids = counts.argsort(descending=True, stable=True)[: size // 4].sort().values
            self.config["draft_vocab_size"] = len(self.ids)
            self.network: Any = Eagle3Network(self.config)
            self.head: Tensor = nn.Parameter(0.02 * torch.randn(len(self.ids), dim))
            self.scale, self.gain = sample.float().square().mean((0, 1)).rsqrt(), 1.0
        else:
            self.ids, self.head = torch.arange(size), target.head.weight.data
            self.network = EagleNetwork(self.config)
            self.scale, self.gain = 1.0, float(sample.std() / self.embed(chats[:64]).std())
        self.rows = target.head.weight[self.ids]
        self.loss = torch.compile(cross_entropy, dynamic=False, disable=not chats.is_cuda)

    def forward(self, chats: Tensor) -> Tensor:
        with torch.no_grad():
            states = self.target.forward(chats, use_cache=False)
            wanted = states.hidden[:, DEPTHS:]
            teacher = F.linear(wanted, self.rows).softmax(-1).to(wanted.dtype)
        embedded, features = self.gain * self.embed(chats), states.features * self.scale
        drafted = unroll(self.network, embedded, features, DEPTHS)[:, :, DEPTHS:].contiguous()
        losses = [0.8**depth * self.loss(x, self.head, teacher) for depth, x in enumerate(drafted)]
        if not self.three:
            losses.append(F.smooth_l1_loss(drafted, wanted.expand_as(drafted)))
        return torch.stack(losses).sum()

    def tensors(self) -> dict[str, Tensor]:
        named = {k.removeprefix("body."): x.clone() for k, x in self.network.state_dict().items()}
        if not self.three:
            named["fc.weight"][:, : self.head.shape[1]] *= self.gain
            return {key: value.bfloat16() for key, value in named.items()}
        named["fc.weight"] *= self.scale
        named = {key.replace("layers.0.", "midlayer."): x.bfloat16() for key, x in named.items()}
        ids, everything = self.ids.cpu(), torch.arange(self.target.config.vocab_size)
        own = {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(everything, ids)}
        return named | own | {"lm_head.weight": self.head.data.bfloat16()}


def train(student: Student, chats: Tensor, batch: int, seconds: float) -> int:
    """For as many steps as the time allows. Returns their number."""
    matrices = [p for p in student.network.parameters() if p.ndim == 2]
    others = [p for p in student.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [
        torch.optim.Muon(matrices, RATE, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, RATE, (0.9, 0.95), weight_decay=0.05),
    ]
    steps, started = 0, time.monotonic()
    while (left := 1 - (time.monotonic() - started) / seconds) > 0:
        with torch.autocast(chats.device.type, torch.bfloat16, chats.is_cuda):
            loss = student(chats[torch.randint(len(chats), (batch,), device=chats.device)])
        loss.backward()
        nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        steps += 1
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = RATE * min(steps / 50, 1, 1.5 * left)
            optimizer.step()
            optimizer.zero_grad()
        if steps % 250 == 1:
            print(f"step {steps}, {left:.0%} of the time left: loss {loss.item():.3f}", flush=True)
    return steps


def main(
    out: Annotated[Path, typer.Argument(help="The checkpoint's folder.")],
    eagle3: bool = True,
    model: str = SMOL_135M,
    tokens: Annotated[int, typer.Option(help="Of the text that the target writes.")] = 6_000_000,
    with_documents: Annotated[float, typer.Option(help="The share of such chats.")] = 0.0,
    seconds: Annotated[float, typer.Option(help="Of training, after the writing.")] = 60,
    batch: int = 48,
) -> None:
    random.seed(0)
    torch.manual_seed(0)
    target, started = CausalLM(ModelSource(model), LoadOptions.choose()), time.monotonic()
    with torch.no_grad():
        chats = write_chats(target, tokens // LENGTH, with_documents)
        student = Student(target, chats, eagle3).to(target.device)
    print(f"wrote {chats.numel():,} tokens in {time.monotonic() - started:.0f} s", flush=True)
    torch.cuda.empty_cache()
    steps = train(student, chats, batch, seconds)
    out.mkdir(parents=True, exist_ok=True)
    save_file(student.tensors(), out / "model.safetensors")
    (out / "config.json").write_text(json.dumps(student.config, indent=2))
    print(f"trained on {steps * batch * LENGTH:,} tokens, in {steps:,} steps")


if __name__ == "__main__":
    typer.run(main)
