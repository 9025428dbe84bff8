"""The README.md of a bundle on the hub."""

import json

from rdk.markup import fenced, markdown
from rdk.serving.engine import LAUNCHERS, launcher_of
from rdk.store.bundle import Bundle
from rdk.store.manifest import SOME_DRAFT, SOME_TARGET, Manifest


def model_card(bundle: Bundle) -> str:
    about, models = bundle.about, bundle.about.models
    on_hub = sorted({models.target, models.draft} - {SOME_TARGET, SOME_DRAFT, None}, key=str)
    metadata = {"library_name": "rdk", "tags": ["speculative-decoding"], "base_model": on_hub}
    metadata["base_model_relation"] = "adapter" if on_hub else ""  # not a merge of the two
    what = f"The {about.best_head} draft head" if about.sketch else "Token maps"
    facts = {
        "target": models.target,
        "drafter": f"{models.draft} ({models.algorithm})" if models.draft else "none",
        "calibration text": f"{about.data.tokens:,} tokens",
        "token maps": f"{about.settings.size:,} of {about.vocabulary.size:,} ids",
        "statistics": "included" if bundle.has_statistics else "left out",
        "built by": f"RDK {about.rdk}",
        "bundle's hash": bundle.digest,
    }
    header = [f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value]
    parts = [
        "\n".join(["---", *header, "---"]),
        f"# {what} for {markdown(models.target)}",
        "An RDK bundle, for speculative decoding. It changes how tokens are drafted. The target "
        "still verifies each draft, so its output does not change.",
        "\n".join(f"- **{name}:** {markdown(fact)}" for name, fact in facts.items()),
        "## Serving",
        "With RDK installed beside the engine:",
        *(fenced(launcher_of(engine).serve_line(bundle)) for engine in LAUNCHERS),
        *_measured(about),
    ]
    return "\n\n".join(parts) + "\n"


def _measured(about: Manifest) -> list[str]:
    if (results := about.results) is None:
        return []
    heads = {name: (own.bytes, own.retention) for name, own in results.heads.items()}
    text = f"on {results.positions:,} held-out positions of the calibration text"
    if boost := about.boost:
        heads["boosted"] = boost.variants[boost.kept].bytes, boost.variants[boost.kept].retention
        text += f" ({boost.positions:,} for boosted)"
    rows = [
        f"| {markdown(name)} | {read / 1e6:,.2f} | {'n/a' if kept is None else f'{kept:.1f}'} |"
        for name, (read, kept) in heads.items()
    ]
    return [
        "## Measured",
        f"Retention is how often a head drafts the {results.against}'s token, as a percentage of "
        f"how often the full head does. It was measured {text}. Other traffic gives other "
        f"figures: `rdk compare` measures yours.",
        "\n".join(["| head | MB read in a step | retention, % |", "|:--|--:|--:|", *rows]),
    ]
