"""The SGLang plugin: the only package that imports sglang.

plugin       the entry point: carries our flags to the scheduler
flags        those flags, and what can be checked before any process starts
internals    every name of SGLang's draft worker and scheduler that RDK relies on
proposal     hands a head's top-k to SGLang in place of V logits
install      chooses the head, and keeps it true to the weights
recording    gathers a drafter's states from live traffic
qwen3_eagle  a draft class that SGLang lacks
job          runs an engine in a process of its own
"""
