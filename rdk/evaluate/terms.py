"""What each word of a report means, for a reader who has not seen the manual."""

from collections.abc import Collection

from rdk.evaluate.results import RECALL_AT, Comparison

METRICS = {
    "agreement": "how often a head's top token is the target's",
    "overlap": "the overlap of a head's distribution with the target's",
    "accept_length": "accept length",
}
_IDEA = {
    "target, drafter": "A small drafter guesses the next tokens, and the target, the model being "
    "served, verifies them all in one pass. That is one cycle.",
    "head": "The drafter's last layer, which scores the vocabulary. It decides how many drafts are "
    "accepted and how long they take, but not the output.",
    "token map": "A list of token ids, cut from a ranking of all tokens, that a head keeps.",
}
_SETTINGS = {
    "batch": "The requests that are served at a time.",
    "tree": "The shape of a draft, as steps/paths/tokens. Drafts of 5/8/64 take 5 steps that each "
    "extend the best 8 paths, and the target verifies the best 64 tokens.",
    "positions": "The tokens of the target's answers, at each of which every head drafted.",
}
_NO_LOOPS = "without the answers that loop, which is to repeat what they have just said."
_FILLER = "The part of a map that no text chose: the lowest of the ids that were never seen."
_COLUMNS = {
    "speed, no loops": f"Speed {_NO_LOOPS}",
    "retention %, no loops": f"Retention {_NO_LOOPS}",
    "over plain": "Measured speed, as a factor of that with no speculation.",
    "accept length": "The tokens that one cycle yields, with the target's own extra token.",
    "accept length (est.)": "The tokens that one cycle yields, with the target's own extra token. "
    "It is estimated from the drafts at each position, with no decoding.",
    "behind sketch": "How many tokens the accept length is below the sketch head's.",
    "tokens/s": "Output tokens in a second, over all requests.",
    "ms/token": "The milliseconds that a request waits for each token.",
    "identical": "The answers that equal the reference's, which the settings name, in every run.",
    "bytes": "What the head reads in a step, as a share of what the full head reads.",
    "µs": "The microseconds of one call of the head on this device.",
    "agreement %": "How often the head's top token is the target's.",
    "overlap %": "The chance that a sampled draft is accepted: the sum, over all tokens, of the "
    "smaller of the head's and the target's probability.",
    f"top-{RECALL_AT} %": f"How often the target's top token is among the head's best {RECALL_AT}.",
    "out of reach %": "The answers' tokens for which the drafter's own head has no row.",
    "of probability %": "The target's probability on all tokens that are out of reach.",
    "boosted wins back %": "The tokens out of reach that the boosted head drafts rightly.",
}
_ROWS = {
    "full": "The head that the drafter comes with. All others are compared with it.",
    "plain": "The target alone, with no speculation.",
    "pruned": "Only the rows of a token map. A label gives the map's ranking and its size.",
    "prior": "The full head, with its probability outside a token map shared out by fixed shares.",
    "mean-row": "A token map's rows, and one mean row that stands for all the rest.",
    "affinity": "A token map's rows, which pass probability on to tokens that vary with them.",
    "affinity-linear": "The affinity head's cheaper form.",
    "sketch": "Estimates every score from a compressed head, and computes the best few exactly.",
    "boosted": "The sketch, with two additions where they pay: rows for tokens that the drafter's "
    "own head lacks, and favour for tokens that continue text which is already in the request.",
    "restored": "The sketch, with rows for the tokens that the drafter's own head lacks.",
    "context": "The sketch, favouring tokens that continue text which is already in the request.",
    "auto": "A boosted head that the server fits by itself, with no bundle.",
}
_RANKINGS = {
    "freq": "A map of the tokens that the calibration text holds most often.",
    "var": "A map of the tokens whose probability under the target varies most.",
    "mean": "A map of the tokens with the highest mean probability under the target.",
    "blend": "A map by mean probability, helped by the tokenizer's own order. It is the default.",
}


def is_measured(comparison: Comparison) -> bool:
    """Whether its speeds are an engine's."""
    return "repeats" in comparison.settings


def terms(comparison: Comparison, headers: Collection[str]) -> dict[str, str]:
    """Those that these columns and the comparison's rows use."""
    speed = "Serving speed, as a factor of that with the full head. "
    brackets = "A 95% interval, left out where the sample is too small. It holds the spread "
    if is_measured(comparison):
        speed += "It was measured in the engine."
        brackets += "between prompts, and for speeds that between the engine's starts."
    else:
        speed += "It is an estimate: the gain in accept length, times the gain in a cycle's time, "
        speed += "of which the head's part is measured and the rest is modelled."
        brackets += "between prompts, and for speed that between timings."
    metric = METRICS[comparison.metric].capitalize()
    retention = f"{metric}, as a percentage of the full head's. Over 100 is better than that head."
    columns = {"speed": speed, "retention %": retention} | _COLUMNS
    heads, maps = ({getattr(row, part) for row in comparison.results} for part in ("head", "map"))
    return {
        **_IDEA,
        **{name: text for name, text in columns.items() if name in headers},
        "[low, high]": brackets,
        **{name: text for name, text in _SETTINGS.items() if name in comparison.settings},
        **{name: text for name, text in _ROWS.items() if name in heads},
        **{name: text for name, text in _RANKINGS.items() if name in maps | {*comparison.coverage}},
        **({"filler": _FILLER} if any(round(row.filler) for row in comparison.results) else {}),
    }
