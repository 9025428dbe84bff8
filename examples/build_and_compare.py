"""Build a small bundle, and compare a token map and the boosted head with the drafter's own head.

python examples/build_and_compare.py HuggingFaceTB/SmolLM2-360M-Instruct \\
    HuggingFaceTB/SmolLM2-135M-Instruct out/example
"""

import sys

import rdk

target, draft, out = sys.argv[1:]
bundle = rdk.build(target, out, draft=draft, tokens=2000)
comparison = rdk.compare(bundle, heads=["pruned", "boosted"], limit=4, decode=True, tree="3/1/4")
for row in comparison.results:
    length = row.figures["accept_length"].value
    print(f"{row.label}: {length:.2f} tokens a cycle, for {comparison.cost(row):.2f} of the bytes")
