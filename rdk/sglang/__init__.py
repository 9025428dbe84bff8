"""The SGLang plugin: the only folder that imports sglang.

plugin       the entry point: carries our flags to the scheduler
flags        those flags, and the servers that cannot take them
adapter      every name of SGLang's draft worker and scheduler that RDK relies on
proposal     hands a head's top-k to SGLang in place of V logits
drafts       settles what keeps a published draft from starting
qwen3_eagle  a draft class that SGLang lacks
launcher     the command lines that start SGLang
job          the offline engine, for benchmarks and builds
"""
