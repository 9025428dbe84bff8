"""A tiny Qwen3 and a DFlash drafter for it, wired by hand so that each of its parts counts.

A token's embedding spells out codes for itself and its next four successors, so shifting it by one
code leads one token ahead. The drafter's heads look one to four positions back and shift what they
find, from the block's first token or from the target's features. A head of its second layer looks
one position ahead. Each of the target's layers turns the embedding further, so only the right taps
make sense. Noise then spoils most last drafts of a block, and a few others.
"""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.tiny import DIM, VOCAB, edit_tensors, make_config, make_lm

BLOCK, MASK = 5, VOCAB - 1
SHAPE = f"{BLOCK - 1}/1/{BLOCK}"
TARGET_LAYER_IDS = [0, 2]

_CODE, _CONTENT = 24, 120  # the other 8 numbers of an embedding are the same for all tokens
_TURNS = (1, 2, 3, -6)
_CONSTANT = F.pad(torch.full([DIM - _CONTENT], 1 / 8), (_CONTENT, 0))


def make_dflash_target(folder, *, loop=0, **changes):
    """As with `make_lm`, each token has one successor, and a `loop` makes answers repeat."""
    make_lm(folder, family="qwen3", num_hidden_layers=len(_TURNS), **changes)
    cycle = 2 + torch.randperm(MASK - 2)
    after = torch.arange(VOCAB)
    after[cycle] = torch.cat([part.roll(-1) for part in cycle.split(loop or len(cycle))])
    codes = [F.normalize(torch.randn(VOCAB, _CODE)) * _CODE**0.5]
    while len(codes) < _CONTENT // _CODE:
        codes.append(codes[-1][after])
    content = torch.cat(codes, 1)
    head = torch.randn_like(content)
    head[after[cycle]] = content[cycle]
    embedding = F.pad(content, (0, DIM - _CONTENT), value=1)
    embedding[MASK] = 0.1 * embedding[MASK] + 31 * _CONSTANT

    def rewire(tensors):
        for layer, turn in enumerate(_TURNS):  # a gate that is always open makes an MLP linear
            mlp = f"model.layers.{layer}.mlp"
            tensors[f"{mlp}.gate_proj.weight"][:DIM] = 8 * _CONSTANT
            tensors[f"{mlp}.up_proj.weight"][:DIM] = torch.eye(DIM)
            tensors[f"{mlp}.down_proj.weight"][:, :DIM] = (_turn(turn) - torch.eye(DIM)) / 8
        lm_head = 0.15 * F.pad(head, (0, DIM - _CONTENT))
        return tensors | {"model.embed_tokens.weight": embedding, "lm_head.weight": lm_head}

    return edit_tensors(folder, rewire)


def make_dflash(folder, *, noise=0.055, **changes):
    """In its authors' layout, which both engines load: no embedding, head or tokenizer."""
    config = _layer_config() | {
        "architectures": ["DFlashDraftModel"],
        "block_size": BLOCK,
        "num_target_layers": len(_TURNS),
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": TARGET_LAYER_IDS},
    }
    return _save(folder, config | changes, _tensors(noise))


def make_speculators_dflash(folder, target, *, rows=3 * VOCAB // 4, noise=0.055, **changes):
    """The same drafter as speculators saves it, with a head of `rows`. Only vLLM loads it."""
    tensors, theirs = _tensors(noise), load_file(target / "model.safetensors")
    ids = torch.randperm(VOCAB)[:rows].sort().values
    tensors |= {
        "embed_tokens.weight": theirs["model.embed_tokens.weight"],
        "lm_head.weight": theirs["lm_head.weight"][ids],
        "d2t": ids - torch.arange(rows),
        "t2d": torch.isin(torch.arange(VOCAB), ids),
    }
    config = {
        "architectures": ["DFlashDraftModel"],
        "speculators_model_type": "dflash",
        "speculators_config": {
            "algorithm": "dflash",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": BLOCK - 1}],
            "verifier": {"architectures": ["Qwen3ForCausalLM"], "name_or_path": str(target)},
        },
        "transformer_layer_config": _layer_config(),
        "aux_hidden_state_layer_ids": [layer + 1 for layer in TARGET_LAYER_IDS],
        "block_size": BLOCK,
        "draft_vocab_size": rows,
        "mask_token_id": MASK,
    }
    return _save(folder, config | changes, tensors)


def _layer_config():
    return make_config("qwen3", num_attention_heads=4).to_diff_dict()


def _tensors(noise):
    torch.manual_seed(3)
    undone = [_turn(-sum(_TURNS[: layer + 1])) for layer in TARGET_LAYER_IDS]
    nothing = torch.zeros(DIM, DIM)
    layers = [
        ([_looks(back) for back in (1, 2, 3, 4)], [*map(_shift, range(3)), 5 * _shift(3)]),
        ([_looks(-1), *[nothing] * 3], [3.5 * _shift(-1), *[nothing] * 3]),
    ]
    cancels = 0.4 * torch.randn(DIM, DIM)  # only if both taps are right
    fc = torch.cat(
        [(_turn(0) + sign * cancels) @ x for sign, x in zip((1, -1), undone, strict=True)], 1
    )
    wiring, norms = {"fc": fc}, {"hidden_norm": 0.6, "norm": 2.5}
    for index, (queries, outputs) in enumerate(layers):
        attention, mlp = f"layers.{index}.self_attn", f"layers.{index}.mlp"
        wiring |= {
            f"{attention}.q_proj": torch.cat(queries),
            f"{attention}.k_proj": _looks(0),
            f"{attention}.v_proj": _shift(0),
            f"{attention}.o_proj": torch.cat(outputs, 1),
            f"{mlp}.gate_proj": torch.zeros(2 * DIM, DIM),
            f"{mlp}.up_proj": torch.zeros(2 * DIM, DIM),
            f"{mlp}.down_proj": torch.zeros(DIM, 2 * DIM),
        }
        norms |= {f"{attention}.q_norm": 3, f"{attention}.k_norm": 1}
        norms |= {f"layers.{index}.{x}_layernorm": 1 for x in ("input", "post_attention")}
    tensors = {name: x + noise * torch.randn_like(x) for name, x in wiring.items()}
    tensors |= {name: gain * torch.empty(DIM).uniform_(0.8, 1.2) for name, gain in norms.items()}
    return {f"{name}.weight": x for name, x in tensors.items()}


def _turn(by):
    return torch.block_diag(torch.eye(_CONTENT).roll(by, 0), torch.eye(DIM - _CONTENT))


def _shift(codes):
    content = torch.arange(_CONTENT)
    return F.pad((content[:, None] + codes * _CODE == content).float(), (0, DIM - _CONTENT) * 2)


def _looks(back):
    """A query whose rotary angles line up with those of the key `back` positions before it."""
    pairs = torch.arange(DIM // 2)
    angles, fast = -back * 10_000 ** (-pairs / len(pairs)), pairs < 16
    return 16 * torch.cat([angles.cos() * fast, angles.sin() * fast]).outer(_CONSTANT)


def _save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
