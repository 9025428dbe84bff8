"""A drafter's own head and embedding. Where it has none, it borrows the target's."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from rdk.errors import RdkError
from rdk.maps.load import has_every_token, trained_ids
from rdk.models.causal import CausalLM
from rdk.models.packed import unpacked
from rdk.models.source import ModelSource
from rdk.output_layer import OutputLayer, row_ids
from rdk.quantised import Weight

HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"


def head_ids(weights: Mapping[str, Weight], name: str, target: ModelSource) -> Tensor | None:
    """The token of each row of its head, or None if row i is token i."""
    vocabulary, d2t = target.vocabulary, None
    rows = len(weights[HEAD]) if HEAD in weights else vocabulary.size
    if "lm_head.bias" in weights:
        raise RdkError(f"the head of {name} has a bias, which draft heads do not support")
    if "d2t" in weights:
        ids = trained_ids(weights, Path(name))
        d2t = ids - torch.arange(len(ids))
    elif has_every_token(rows, vocabulary):  # it and the target may be padded differently
        return None if rows >= vocabulary.size else torch.arange(rows)
    return row_ids(d2t, rows, vocabulary.size, name)


def head_of(weights: Mapping[str, Weight], name: str, target: CausalLM) -> OutputLayer:
    own, size = weights.get(HEAD), target.config.vocab_size
    theirs, ids = target.output_layer(bias=own is None), head_ids(weights, name, target.source)
    own = own.to(target.dtype) if isinstance(own, Tensor) else own
    weight = theirs.weight if own is None else own[:size].to(target.device)
    return OutputLayer(weight, size, ids, target=None if ids is None else theirs)


def embedding_of(weights: Mapping[str, Weight], target: CausalLM) -> nn.Module:
    table = unpacked(weights[EMBEDDING], target.device, target.dtype)
    return nn.Embedding(len(table), table.shape[1], _weight=table, _freeze=True)
