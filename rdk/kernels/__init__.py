"""The sketch head's draft step, in Triton (`fused`) and in torch (`reference`). Knows only tensors.

project   one matmul gives the hot logits and the int8 query z
scan      codes @ z estimates every cold logit; each group of tokens yields its winner
rescore   each slice of the groups yields its best winners, whose logits are made exact
finish    softmax over the hot and rescored logits, then top-k
"""
