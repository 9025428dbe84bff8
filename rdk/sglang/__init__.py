"""The SGLang plugin: the only package that imports sglang.

flags      our flags, and what can be checked before any process starts
plugin     the entry point: carries the flags to the scheduler
install    puts the head into the draft worker
proposal   hands the head's top-k to SGLang in place of V logits
"""
