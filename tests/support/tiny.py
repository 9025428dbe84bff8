"""Tiny models of the real architectures, wired by hand so that their drafts get accepted.

Each token has one successor, whose row of the head is that token's embedding. The target's layers
add only a little to the embedding, so it follows the successors by a wide margin, in any dtype.
The drafters see the same signal through noise, and are right about four times in five.
"""

import functools
import json
import shutil
from itertools import accumulate
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rdk.corpus.builtin import builtin_prompts
from rdk.drafters.eagle import EagleNetwork
from rdk.drafters.eagle3 import Eagle3Network

VOCAB, DIM = 4096, 128
BOS, EOS = 0, 1
LOOP = 23  # tokens, which divides the number of ordinary ones
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@functools.cache
def _trained(size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([doc.content[0]["content"] for doc in builtin_prompts()], trainer)
    spec = json.loads(tokenizer.to_str())
    vocab = spec["model"]["vocab"]
    vocab |= {f"unused{i}": i for i in range(len(vocab), size)}
    return json.dumps(spec)


def make_tokenizer(size=VOCAB):
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(size)),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def make_config(family="llama", **changes):
    settings = dict(
        vocab_size=VOCAB,
        hidden_size=DIM,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2 if family == "qwen2" else 1,
        head_dim=64 if family == "qwen2" else 128,
        max_position_embeddings=1024,
        tie_word_embeddings=False,
        bos_token_id=BOS,
        eos_token_id=EOS,
    )
    return AutoConfig.for_model(family, **settings | changes)


def make_lm(folder, *, noise=0.0, sharpness=0.15, family="llama", tokens=None, loop=0, **changes):
    """A target, or with `noise` a standalone drafter for the target of the same settings."""
    torch.manual_seed(0)
    config = make_config(family, **changes)
    model = AutoModelForCausalLM.from_config(config)
    embedding = torch.randn(config.vocab_size, config.hidden_size)
    # One cycle through all the ordinary tokens: no answer repeats itself or stops.
    cycle = 2 + torch.randperm((tokens or config.vocab_size) - 2)
    head = torch.randn_like(embedding)
    # With a `loop`, many short cycles: every answer repeats itself, as the context can see.
    successors = torch.cat([part.roll(-1) for part in cycle.split(loop or len(cycle))])
    head[successors] = embedding[cycle]
    model.lm_head.weight.data = sharpness * head
    model.get_input_embeddings().weight.data = embedding + noise * torch.randn_like(embedding)
    model.save_pretrained(folder)
    make_tokenizer(tokens or config.vocab_size).save_pretrained(folder)
    return folder


def successors(target):
    tensors = load_file(Path(target) / "model.safetensors")
    return (tensors["model.embed_tokens.weight"] @ tensors["lm_head.weight"].T).argmax(1).tolist()


def following(successors, token, count):
    return list(accumulate(range(count - 1), lambda last, _: successors[last], initial=token))


def write_loops(target, file):
    """Text as the looping target writes it: twice round each of many loops."""
    after = successors(target)
    texts = ([BOS, *following(after, token, 2 * LOOP)] for token in range(2, 140))
    file.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in texts))
    return file


def lean_on_context(target, folder):
    """A copy whose sharp, strong attention often overrules the successors, so that a wrong mask,
    position or cache entry changes its answer."""
    last = json.loads((target / "config.json").read_text())["num_hidden_layers"] - 1
    gains = {f"model.layers.{last}.self_attn.{x}_proj.weight": 8 for x in "qk"}
    gains[f"model.layers.{last}.self_attn.o_proj.weight"] = 48

    def change(tensors):
        return {key: value * gains.get(key, 1) for key, value in tensors.items()}

    return edit_tensors(shutil.copytree(target, folder), change)


def make_eagle(folder, *, family="llama", fc_name="fc", gain=2.0, **changes):
    """An EAGLE checkpoint as published: one layer, and neither a head nor a tokenizer."""
    torch.manual_seed(1)
    config = make_config(family, num_hidden_layers=1).to_diff_dict()
    config |= {"architectures": [f"{family.capitalize()}ForCausalLMEagle"]} | changes
    network = EagleNetwork(config)
    for name, parameter in network.body.named_parameters():
        if "proj" in name:  # large enough that attention and positions shape the output
            parameter.data.normal_(std=0.06)
        elif "norm" in name:
            parameter.data.uniform_(0.7, 1.3)
    network.fc.weight.data.normal_(std=0.06)[:, DIM:] *= 0.5
    network.fc.weight.data[:, :DIM] += torch.eye(DIM) * gain / 6
    return _save(folder, config, network, lambda key: key.replace("fc.", f"{fc_name}."))


def make_eagle3(folder, target, *, rows=3 * VOCAB // 4, dim=DIM, noise=0.04):
    """A token reaches EAGLE-3's output only through attention, so each attends mostly to itself."""
    torch.manual_seed(2)
    config = make_config(num_hidden_layers=1, hidden_size=dim).to_diff_dict()
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": rows}
    config |= {} if dim == DIM else {"target_hidden_size": DIM}
    network = Eagle3Network(config)
    attention, own = network.body.layers[0].self_attn, torch.eye(DIM, 2 * dim)
    for layer, wiring in [
        (attention.q_proj, 0.75 * own.repeat(2, 1)),
        (attention.k_proj, 0.75 * own),
        (attention.v_proj, own),
        (attention.o_proj, 0.5 * torch.eye(dim, 2 * DIM)),
    ]:
        layer.weight.data = wiring + 0.02 * torch.randn_like(wiring)
    network.fc.weight.data.normal_(std=noise)
    ids = torch.randperm(VOCAB)[:rows].sort().values
    theirs, widen = load_file(target / "model.safetensors"), torch.eye(DIM, dim)
    extra = {
        "lm_head.weight": theirs["lm_head.weight"][ids] @ widen,
        "d2t": ids - torch.arange(rows),
        "t2d": torch.isin(torch.arange(VOCAB), ids),
    }
    if dim != DIM:
        extra["embed_tokens.weight"] = theirs["model.embed_tokens.weight"] @ widen
    return _save(folder, config, network, lambda key: key.replace("layers.0.", "midlayer."), extra)


def make_mtp_model(folder, noise=0.15, **changes):
    """A target in MiMo's layout: Qwen2, with a multi-token-prediction layer of its own."""
    tensors = load_file(make_lm(folder, family="qwen2", **changes) / "model.safetensors")
    own = {
        key.removeprefix("model.layers.0."): value
        for key, value in tensors.items()
        if ".layers.0." in key
    }
    own |= {f"{name}_layernorm.weight": torch.ones(DIM) for name in ("token", "hidden", "final")}
    own["input_proj.weight"] = torch.eye(DIM, 2 * DIM).roll(DIM, 1) + noise * torch.randn(
        DIM, 2 * DIM
    )
    tensors |= {f"model.mtp_layers.0.{key}": value.clone() for key, value in own.items()}
    save_file(tensors, folder / "model.safetensors")
    return edit_config(folder, architectures=["MiMoForCausalLM"], num_nextn_predict_layers=1)


def make_qwen35(folder):
    """Qwen3.5's layout: a composite config, gated attention, and an MTP layer of its own."""
    plain = load_file(make_lm(folder, family="qwen3") / "model.safetensors")
    tensors = {}
    for key, value in plain.items():
        if key.endswith("q_proj.weight"):  # each head's gate follows its query
            value = value.view(2, 1, DIM, DIM).repeat(1, 2, 1, 1).flatten(0, 2)
        value = value - 1 if "norm" in key else value
        tensors[key.replace("model.", "model.language_model.")] = value
        if ".layers.0." in key:
            tensors[key.replace("model.", "mtp.")] = value.clone()
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{name}.weight"] = torch.zeros(DIM)
    tensors["mtp.fc.weight"] = torch.eye(DIM, 2 * DIM) + 0.15 * torch.randn(DIM, 2 * DIM)
    save_file(tensors, folder / "model.safetensors")
    text = make_config(
        "qwen3_5_text", layer_types=["full_attention"] * 2, full_attention_interval=1
    )
    vision = dict(hidden_size=32, intermediate_size=32, depth=1, num_heads=2, out_hidden_size=DIM)
    config = AutoConfig.for_model("qwen3_5", text_config=text.to_dict(), vision_config=vision)
    config.architectures = ["Qwen3_5ForConditionalGeneration"]
    config.text_config.mtp_num_hidden_layers = 1
    config.save_pretrained(folder)
    return edit_config(folder, language_model_only=True, dtype="bfloat16")


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def _save(folder, config, network, rename, extra=None):
    tensors = {rename(key.removeprefix("body.")): x for key, x in network.state_dict().items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | (extra or {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
