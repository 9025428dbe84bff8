"""A draft step, in Triton (`fused`) and in torch (`reference`). This folder knows only tensors.

project   one matmul gives the hot logits and the int8 query z
scan      codes @ z estimates every cold logit; each group of tokens yields its winner
bars      the estimate that a winner must beat, if only the top token is wanted
rescore   each slice of the groups yields its best winners, whose logits are made exact
pick      in the place of those four, where the whole matmul is quicker: each group's best logit
match     finds what followed the latest tokens earlier in the request
boost     raises those tokens' logits, and takes the top token (boosted head only)
finish    softmax over the scored tokens and their top k, or else the top token alone
tap       in a server, keeps a sample of the states, and later the target's token for each
"""

import math

RANK_STEP = 64  # a row of codes is a whole number of 16-byte loads
PICKED = 1024  # groups of `pick`. With so many, two likely tokens seldom share one.
ALL_UP_TO = 8  # states. For so few, finding the bars takes longer than rescoring every pick.


def rank_step(rank: int) -> int:
    """The columns that the scan takes at a time: up to 32 bytes of a row's codes."""
    return math.gcd(rank, 128)
