"""DFlash (arXiv 2602.06036): a whole block of drafts from one pass over mask tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

from rdk.drafters.dflash_config import DFlashConfig, Reach, block_shape, is_dflash
from rdk.drafters.drafter import DEPTHS, BlockDrafter
from rdk.drafters.layers import check_made_for, check_taps, decoder_stack, fill
from rdk.drafters.own_rows import EMBEDDING, embedding_of, head_ids, head_of
from rdk.errors import RdkError
from rdk.models.answers import batch_tokens
from rdk.models.attention import without_cudnn
from rdk.models.causal import CausalLM
from rdk.models.checkpoint import Checkpoint, load_torch_file
from rdk.models.packed import bytes_per_weight
from rdk.models.source import ModelSource, optional_file


class DFlashNetwork(nn.Module):
    """Qwen3's layers. The keys and values of the text so far come from the target's features."""

    def __init__(self, config: Mapping[str, Any], features: int, reach: Sequence[Reach]) -> None:
        super().__init__()
        self.body, self._reach = decoder_stack(config), reach
        dim, eps = config["hidden_size"], self.body.config.rms_norm_eps
        self.mask = nn.Parameter(torch.empty(dim))  # the embedding of a token yet to be drafted
        self.fc = nn.Linear(features, dim, bias=False)
        self.hidden_norm, self.norm = Qwen3RMSNorm(dim, eps), Qwen3RMSNorm(dim, eps)

    def remember(self, features: Tensor, cache: Any) -> None:
        """[T, f]. Every layer reads the same projection, and none has to run."""
        text = self.hidden_norm(self.fc(features))[None]
        positions = torch.arange(len(features), device=text.device) + cache.get_seq_length()
        rotary = self.body.rotary_emb(text, positions[None])
        for index, layer in enumerate(self.body.layers):
            attention = layer.self_attn
            heads = (1, len(features), -1, attention.head_dim)
            keys = attention.k_norm(attention.k_proj(text).view(heads)).transpose(1, 2)
            values = attention.v_proj(text).view(heads).transpose(1, 2)
            cache.update(apply_rotary_pos_emb(keys, keys, *rotary)[1], values, index)

    @without_cudnn
    def forward(self, embedded: Tensor, starts: Tensor, cache: Any) -> Tensor:
        """[B, n, d] blocks of one text, at [B] places. Each sees itself and the text before it."""
        known, size = cache.get_seq_length(), embedded.shape[1]
        text = torch.arange(known, device=starts.device)
        start = starts.repeat_interleave(size)
        positions = start + torch.arange(size, device=starts.device).repeat(len(starts))
        sees = torch.cat([text < start[:, None], start == start[:, None]], 1)
        back = positions[:, None] - torch.cat([text, positions])
        hidden = embedded.flatten(0, 1)[None]
        rotary = self.body.rotary_emb(hidden, positions[None])
        masks = {reach: (sees & reach.covers(back))[None, None] for reach in set(self._reach)}
        for layer, reach in zip(self.body.layers, self._reach, strict=True):
            hidden = layer(hidden, masks[reach], positions[None], cache, position_embeddings=rotary)
        cache.crop(-len(positions))
        states: Tensor = self.norm(hidden).view_as(embedded)
        return states


class DFlashDrafter(BlockDrafter):
    def __init__(self, checkpoint: Checkpoint, target: CausalLM) -> None:
        self._config = config = DFlashConfig.of(checkpoint)
        self.taps = sorted(config.taps(target.config.num_hidden_layers))
        self.shape, weights = block_shape(checkpoint), checkpoint.weights(target.dtype)
        own = EMBEDDING in weights
        self._embed = embedding_of(weights, target) if own else target.model.get_input_embeddings()
        features = len(self.taps) * target.config.hidden_size
        self.body = self._network = DFlashNetwork(config.layers, features, config.reach)
        usual = self._embed(torch.tensor(config.mask_id, device=target.device))
        fill(
            self.body, weights | {"mask": _trained_mask(checkpoint, usual)}, checkpoint.name, target
        )
        self.bytes_per_weight = bytes_per_weight(weights)
        self.output = replace(head_of(weights, checkpoint.name, target), transform=config.transform)

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        return is_dflash(checkpoint)

    @staticmethod
    def check(checkpoint: Checkpoint, target: ModelSource) -> None:
        config = DFlashConfig.of(checkpoint)
        check_made_for(checkpoint.name, config.layers, target, "hidden_size", "vocab_size")
        depth = target.runnable_config.get_text_config().num_hidden_layers
        check_taps(checkpoint.name, config.taps(depth), target)
        head_ids(checkpoint.weights(torch.float32), checkpoint.name, target)

    def states(
        self,
        sequences: Sequence[Tensor],
        features: Sequence[Tensor],
        depths: int = DEPTHS,
        since: int = 0,
    ) -> list[Tensor]:
        return [
            self._everywhere(*text, depths, since) for text in zip(sequences, features, strict=True)
        ]

    def remember(self, features: Tensor, cache: Any) -> None:
        self._network.remember(features, cache)

    def blocks(self, anchors: Tensor, starts: Tensor, cache: Any) -> Tensor:
        steps = self.shape.steps
        embedded = self._network.mask.repeat(len(anchors), steps + self._config.idle, 1)
        embedded[:, 0] = self._embed(anchors)
        states: Tensor = self._network(embedded, starts, cache)[:, -steps:]
        return states

    def _everywhere(self, ids: Tensor, features: Tensor, depths: int, since: int) -> Tensor:
        """A block from every token of a text but the first, which no engine drafts from."""
        self.remember(features, cache := DynamicCache())
        ids, depths = ids.to(features.device), min(depths, self.shape.steps)
        states = features.new_full((depths, len(ids) + depths, self.output.dim), torch.nan)
        depth = torch.arange(depths, device=ids.device)
        # Few at a time, as the mask over them grows with the square of their number.
        at_once = max(batch_tokens(ids.device) // 4 // self.shape.tokens, 1)
        for first in range(max(since, 1), len(ids), at_once):
            starts = torch.arange(first, min(first + at_once, len(ids)), device=ids.device)
            drafted = self.blocks(ids[starts], starts, cache)
            states[depth, starts[:, None] + depth] = drafted[:, :depths]
        return states[:, : len(ids)]


def _trained_mask(checkpoint: Checkpoint, usual: Tensor) -> Tensor:
    """Some come with a file, which both engines use in place of the mask token's embedding."""
    if not (file := optional_file(checkpoint.name, "mask_embedding.pt")):
        return usual
    content = load_torch_file(file)
    mask = content.get("embedding") if isinstance(content, dict) else content
    if not isinstance(mask, Tensor) or mask.numel() != len(usual):
        raise RdkError(f"{file} does not hold one embedding of {len(usual)} numbers")
    return mask.flatten()
