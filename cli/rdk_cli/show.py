"""`rdk show`: what a bundle holds, what it measured, and how to serve with it."""

import os

from msgspec.structs import astuple

import rdk
from rdk.heads.boosted.numbers import Boost
from rdk.serving.engine import LAUNCHERS, launcher_of
from rdk.store.bundle import FROM_TARGET, Bundle, verify
from rdk.store.manifest import Manifest, Results
from rdk_cli import options as o
from rdk_cli.console import print_json, say, show_table


def command(bundle: o.BundleIn, as_json: o.Json = False) -> None:
    """Summarise a bundle."""
    opened = rdk.open_bundle(bundle)
    if as_json:
        print_json(opened.manifest)
    else:
        summarise(opened, details=True)


_MAPS = {"freq": "by frequency", "var": "by variance", "blend": "recommended"}
_ADDITIONS = {"restored": "restored rows", "context": "the context"}


def summarise(bundle: Bundle, *, details: bool = False) -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK", "0") != "0":
        return
    about = bundle.about
    say(f"{bundle.path}: {about.models.target}, {about.data.tokens:,} tokens")
    if details:
        _describe(about)
    if results := about.results:
        show_table(["head", "bytes read", "of full", "retention"], _rows(about, results))
        how = "" if about.sketch else ", with the target as its own drafter"
        how = how if results.against == "target" else ", as agreement with the full head"
        say(f"Retention is measured on {results.positions:,} held-out positions{how}.")
    if boost := about.boost:
        say(_boost(boost))
    if missing := ", ".join(sorted(FROM_TARGET.difference(about.files))):
        say(f"{missing} need the target's probabilities: `rdk build MODEL` makes them.")
    verify(bundle)
    head = f"the {about.best_head} head" if about.sketch else "the map and your EAGLE drafter"
    say(f"\nServe with {head}:")
    for engine in reversed(LAUNCHERS):  # scripts take SGLang's from the last line
        say(f"  {launcher_of(engine).serve_line(bundle)}")
    if not about.sketch:
        say("\nFor the sketch head, which still drafts rare tokens, run `rdk build` with --draft.")


def _boost(boost: Boost) -> str:
    gains: dict[str, float] = {
        name: (own.retention or 100) - 100 for name, own in boost.variants.items()
    }
    alone = ", ".join(f"{_ADDITIONS[x]} alone {gains[x]:+.1f}%" for x in _ADDITIONS if x in gains)
    measured = f"on {boost.positions:,} held-out positions ({alone})"
    if not boost.kept:
        return f"\nThe boosted head is just the sketch here: no addition clearly paid {measured}."
    kept = " and ".join(_ADDITIONS[name] for name in boost.kept.split("+"))
    return (
        f"\nThe boosted head adds {kept} to the sketch. Against the full head, it changes the "
        f"number of right drafts by {gains[boost.kept]:+.1f}% {measured}."
    )


def _describe(about: Manifest) -> None:
    models, data, vocabulary = about.models, about.data, about.vocabulary
    skipped = f"; {data.skipped:,} bad records skipped" if data.skipped else ""
    facts = {
        "format": f"{about.format}, written by RDK {about.rdk}",
        "drafter": f"{models.draft} ({models.algorithm})" if models.draft else "none",
        "vocabulary": f"{vocabulary.size:,} ids, tokenizer {vocabulary.fingerprint[:12]}",
        "data": (", ".join(data.sources) or "answers to the built-in prompts") + skipped,
        "maps": f"{about.settings.size:,} ids each",
        "files": ", ".join(about.files),
    }
    for name, fact in facts.items():
        say(f"  {name:<11}{fact}")


def _rows(about: Manifest, results: Results) -> list[list[str]]:
    names = {by: f"map of {about.settings.size:,}, {name}" for by, name in _MAPS.items()}
    if sketch := about.sketch:
        names["sketch"] = "sketch: rank {}, {} hot, {} candidates".format(*astuple(sketch))
    return [
        [
            names.get(name, name),
            f"{row.bytes / 1e6:,.2f} MB",
            f"{row.bytes / results.heads['full'].bytes:.3f}",
            "n/a" if row.retention is None else f"{row.retention:.1f}%",
        ]
        for name, row in results.heads.items()
    ]
