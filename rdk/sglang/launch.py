"""The command lines that start SGLang on a bundle's models."""

import shlex

from rdk.bundle import MAPS, Bundle
from rdk.decoding.tree import TreeShape
from rdk.files import real_path
from rdk.manifest import Manifest, Models


def model_flags(about: Manifest, models: Models | None = None) -> list[str]:
    models = models or about.models
    flags = ["--model-path", models.target]
    flags += ["--trust-remote-code"] * about.serving.trust_remote_code
    if models.draft is None or models.algorithm is None:
        return flags
    flags += ["--speculative-algorithm", models.algorithm]
    if (models.algorithm, models.draft) != ("NEXTN", models.target):
        flags += ["--speculative-draft-model-path", models.draft]
    return flags + TreeShape.parse(about.serving.tree, models.algorithm).server_args()


def serve_line(bundle: Bundle) -> str:
    """With the bundle's sketch. If it has none, with its map and a DRAFT of the user's."""
    about, folder = bundle.about, real_path(bundle)
    if about.sketch:
        return shlex.join(
            ["sglang", "serve", *model_flags(about), "--speculative-rdk-head", str(folder)]
        )
    token_map = folder / MAPS["blend" if MAPS["var"] in about.files else "freq"]
    flags = model_flags(about, Models(about.models.target, "DRAFT", "EAGLE"))
    flags += ["--speculative-token-map", str(token_map)]
    if about.serving.dtype is None:  # format 1 did not note it, and the plugin can settle it
        return shlex.join(["sglang", "serve", *flags, "--speculative-rdk-method", "pruned"])
    # Stock SGLang refuses a draft whose context is shorter, or whose dtype is another.
    words = ["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1", "sglang", "serve"]
    return shlex.join([*words, *flags, "--dtype", about.serving.dtype])
