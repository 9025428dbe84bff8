"""Fit a sketch head with no files, and see how often it finds the full head's top token.

python examples/fit_a_head.py HuggingFaceTB/SmolLM2-135M-Instruct README.md
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rdk

name, text = sys.argv[1], Path(sys.argv[2]).read_text("utf-8")
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :2048]
weight = model.get_output_embeddings().weight

with torch.no_grad():
    states = model.base_model(ids).last_hidden_state[0]  # what the model gives to its head
    seen, unseen = states.chunk(2)
    wanted = (unseen @ weight.T).argmax(1)

heads = {"the weight alone": rdk.fit_head(weight), "some states": rdk.fit_head(weight, seen)}
for source, head in heads.items():
    _, tokens = head.topk(unseen, 1)
    found = (tokens[:, 0] == wanted).float().mean()
    share = head.bytes_per_step / (2 * weight.numel())
    print(f"From {source}: {found:.1%} of the top tokens, for {share:.2f} of the bytes")
