"""The SGLang plugin: the only package that imports sglang.

plugin       the entry point: carries our flags to the scheduler
flags        those flags, and what can be checked before any process starts
internals    every name of SGLang's draft worker and scheduler that RDK relies on
proposal     hands a head's top-k to SGLang in place of V logits
install      puts the head, and the recording, into a scheduler as it starts
drafts       settles what keeps a published draft from starting
launch       the command lines that start SGLang
qwen3_eagle  a draft class that SGLang lacks
job          runs an engine in a process of its own
"""
