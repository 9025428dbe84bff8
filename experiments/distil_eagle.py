"""Distil a one-layer EAGLE drafter on the CPU, and save it in the published layout.

The target answers the built-in prompts several times. The drafter learns to continue its states,
two steps deep, so that it also meets its own output as it will when drafting.
"""

import json
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rdk.corpus.encoding import Encoder
from rdk.corpus.passage import Window
from rdk.corpus.writing import assignments, builtin_prompts, write_passages
from rdk.models.causal import CausalLM
from rdk.models.eagle import EagleNetwork, unroll
from rdk.models.loading import Loading, load_tokenizer
from rdk.models.vocabulary import read_vocabulary

DEPTHS = 2
BATCH = 4
ANSWER_TOKENS = 160

Example = tuple[Window, Tensor, Tensor]  # with the target's states, and its likeliest tokens


def write_examples(target: CausalLM, rounds: int) -> list[Example]:
    tokenizer = load_tokenizer(target.name)
    vocabulary = read_vocabulary(target.name, tokenizer)
    plan = assignments(
        target, Encoder(tokenizer, vocabulary.size), len(builtin_prompts()) * ANSWER_TOKENS
    )
    return [
        (window, states.hidden, target.logits(states.hidden).topk(16).indices.unique())
        for seed, assignment in enumerate(plan * rounds)
        for window, states in write_passages(target, assignment, vocabulary.stop_ids, seed)
    ]


def loss_of(
    network: EagleNetwork, target: CausalLM, gain: float, batch: Sequence[Example]
) -> Tensor:
    ids = pad_sequence([window.ids for window, _, _ in batch], batch_first=True)
    wanted = pad_sequence([hidden for _, hidden, _ in batch], batch_first=True)
    scored = torch.zeros_like(ids, dtype=torch.bool)
    for row, (window, _, _) in zip(scored, batch, strict=True):
        row[: len(window.ids)][window.scored] = True
    noisy = wanted + 0.1 * wanted.std() * torch.randn_like(wanted)
    drafted = unroll(network, gain * target.model.get_input_embeddings()(ids), noisy, DEPTHS)
    drafted, wanted = drafted[:, scored], wanted[scored]
    # The whole head would cost several times the drafter. These rows hold nearly all the mass.
    rows = target.head.weight[torch.cat([likely for _, _, likely in batch]).unique()]
    teacher = (wanted @ rows.T).softmax(-1)
    cross_entropy = -(teacher * (drafted @ rows.T).log_softmax(-1)).sum(-1).mean()
    return cross_entropy + 2 * F.smooth_l1_loss(drafted, wanted.expand_as(drafted))


def train(network: EagleNetwork, target: CausalLM, examples: list[Example], steps: int) -> None:
    # Embeddings are far smaller than states. Train on equal scales, then fold the gain into fc.
    embedding = target.model.get_input_embeddings().weight
    gain = float(examples[0][1].std() / embedding.std())
    optimizer = torch.optim.AdamW(
        network.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1.5e-3, steps, pct_start=0.05, anneal_strategy="linear", cycle_momentum=False
    )
    for step in range(steps):
        loss = loss_of(network, target, gain, random.sample(examples, BATCH))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    network.fc.weight.data[:, : embedding.shape[1]] *= gain


def main(
    out: Annotated[Path, typer.Option(help="The checkpoint's folder.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: Annotated[int, typer.Option(help="Answers to each prompt.")] = 3,
    steps: int = 1800,
) -> None:
    random.seed(0)
    torch.manual_seed(0)
    started = time.perf_counter()
    target = CausalLM(model, Loading.choose("cpu", None))
    examples = write_examples(target, rounds)
    tokens = sum(len(window.tokens) for window, _, _ in examples)
    print(f"{tokens:,} tokens after {time.perf_counter() - started:.0f} s", flush=True)

    config: dict[str, Any] = target.config.to_diff_dict() | {
        "architectures": ["LlamaForCausalLMEagle"],
        "num_hidden_layers": 1,
        "tie_word_embeddings": False,
    }
    network = EagleNetwork(config)
    train(network, target, examples, steps)

    out.mkdir(parents=True, exist_ok=True)
    tensors = {key.removeprefix("body."): value for key, value in network.state_dict().items()}
    tensors["embed_tokens.weight"] = target.model.get_input_embeddings().weight
    save_file(tensors, out / "model.safetensors")
    (out / "config.json").write_text(json.dumps(config, indent=2))
    print(f"saved to {out} after {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    typer.run(main)
