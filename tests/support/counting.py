import warnings
from collections import Counter

import rdk
from rdk.store.contents import statistics_of


def counts_in(bundle):
    counts = statistics_of(bundle).counts
    return Counter({token: counts[token].item() for token in counts.nonzero()[:, 0].tolist()})


def counted(model, data, folder, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "only .* distinct tokens")
        return counts_in(rdk.count(model, folder / "counted", data=data, **options))


def by_loop(tokenizer, texts, **options):
    return Counter(token for text in texts for token in tokenizer.encode(text, **options))
