"""A draft step, in Triton (`fused`) and in torch (`reference`). This folder knows only tensors.

project   one matmul gives the hot logits and the int8 query z
scan      codes @ z estimates every cold logit; each group of tokens yields its winner
bars      the estimate that a winner must beat, if only the top token is wanted
rescore   each slice of the groups yields its best winners, whose logits are made exact
match     finds what followed the latest tokens earlier in the request (boosted head only)
mix       raises those tokens' logits (boosted head only)
finish    softmax over the scored tokens and their top k, or else the top token alone
"""

RANK_STEP = 64  # a row of codes is a whole number of 16-byte loads
ALL_UP_TO = 8  # states. For so few, finding the bars takes longer than rescoring every pick.
