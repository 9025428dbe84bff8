"""RDK's own decoder, and transformers' `generate`, on a bundle's models."""

import functools

import torch
from transformers import AutoModelForCausalLM

import rdk
from rdk.decode.decoder import Decoder
from rdk.heads.registry import head_class
from rdk.models.placement import LoadOptions
from rdk.store.materials import Shelf, make_head
from tests.support.tiny import LOOP, following, successors

# More requests than an engine runs at once, of different lengths, so that they come and go.
PROMPTS = [
    [0, *range(start, start + length)]
    for start, length in [(300, 5), (900, 12), (1500, 3), (2100, 9), (2700, 20), (3300, 7)]
]
NEW_TOKENS = [48, 20, 64, 33, 40, 27]


@functools.cache
def decoder_for(path, tree=None, sampling=None):
    return Decoder.load(rdk.open_bundle(path), tree, sampling, LoadOptions.choose("cpu"))


def head_for(bundle, name, sampled=False):
    output = decoder_for(bundle.path).drafter.output
    return make_head(head_class(name), output, Shelf(bundle), sampled=sampled)


def plain_greedy(bundle, prompts=PROMPTS, new_tokens=NEW_TOKENS):
    model = AutoModelForCausalLM.from_pretrained(bundle.about.models.target, dtype=torch.float32)
    return [
        model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=new)[
            0, len(ids) :
        ].tolist()
        for ids, new in zip(prompts, new_tokens, strict=True)
    ]


@torch.no_grad()
def decoded(bundle, name, tree, prompts=PROMPTS, new_tokens=NEW_TOKENS):
    """Each prompt's answer, and the cycles that it took."""
    decoder, head = decoder_for(bundle.path, tree), head_for(bundle, name)
    runs = [
        list(decoder.decode(head, torch.tensor(ids), new))
        for ids, new in zip(prompts, new_tokens, strict=True)
    ]
    return [[token for step in run for token in step.tokens] for run in runs], [
        len(run) - 1 for run in runs
    ]


def copying_prompts(bundle):
    """For the looping target. Each prompt that holds its own answer comes just before one that has
    the same answer and does not: only a leak between requests could help that one."""
    prompts, after = [], successors(bundle.about.models.target)
    for i in range(4):
        loop = following(after, 300 + 700 * i, LOOP)
        prompts += [[0, *loop, *range(9, 9 + 15 * i), *loop[:3]], [0, loop[2]]]
    return prompts, [20, 20, 17, 22, 22, 12, 20, 60]
