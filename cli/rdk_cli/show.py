"""`rdk show`: what a bundle holds, what it measured, and how to serve with it."""

import json
import os
import shlex
from itertools import chain

from msgspec import to_builtins
from msgspec.structs import astuple

import rdk
from rdk.evaluate.filler import filler_of
from rdk.heads.boosted.numbers import Boost
from rdk.maps.filler import MOSTLY, named
from rdk.maps.reach import Reach, can_draft
from rdk.serving.engine import LAUNCHERS, launcher_of
from rdk.store.bundle import FROM_TARGET, SKETCH, Bundle, verify
from rdk.store.manifest import Results
from rdk.store.recommendation import Recommendation, recall
from rdk_cli import options as o
from rdk_cli.console import print_json, say, show_facts, show_table


def command(bundle: o.BundleIn, as_json: o.Json = False) -> None:
    """Summarise a bundle."""
    opened = rdk.open_bundle(bundle)
    if as_json:
        advice = to_builtins(recall(opened))
        print_json(opened.manifest | {"bundle_hash": opened.digest, "recommendation": advice})
    else:
        summarise(opened, details=True)


_MAPS = {"freq": "by frequency", "var": "by variance", "blend": "recommended"}
_ADDITIONS = {"restored": "restored rows", "context": "the context"}


def summarise(bundle: Bundle, *, details: bool = False) -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK", "0") != "0":
        return
    verify(bundle)
    about, rows = bundle.about, _own_rows(bundle)
    compare = shlex.join(["rdk", "compare", bundle.repo or str(bundle.path)])
    say(f"{bundle.repo or bundle.path}: {about.models.target}, {about.data.tokens:,} tokens")
    if details:
        _describe(bundle)
    if results := about.results:
        show_table(["head", "bytes read", "of full", "retention"], _rows(bundle, results, rows))
        how = "" if about.sketch else ", with the target as its own drafter"
        how = how if results.against == "target" else ", as agreement with the full head"
        say(f"Retention is measured on {results.positions:,} held-out positions{how}.")
    if boost := about.boost:
        say(_boost(boost))
    if missing := ", ".join(sorted(FROM_TARGET.difference(about.files))):
        say(f"{missing} need the target's probabilities: `rdk build MODEL` makes them.")
    if about.reach:
        show_reach(about.reach, "the calibration text")
        say(f"`{compare} --prompts FILE` measures that on your traffic.")
    elif rows:
        say(f"\n{can_draft(rows, about.vocabulary.tokens)} `{compare}` says what that costs.")
    _advise(bundle, compare)


def show_reach(reach: Reach, text: str) -> None:
    say(f"\n{reach.summary(text)}")
    if reach.whole.outside:
        show_table(*reach.table())
    if reach.commonest:
        say(f"Most often out of reach: {reach.examples()}")


def show_commands(recommendation: Recommendation) -> None:
    """A command that all engines need comes once."""
    for line in dict.fromkeys(chain(*recommendation.commands.values())):
        say(f"  {line}")


def _advise(bundle: Bundle, compare: str) -> None:
    """Scripts expect one line for each engine, with the bundle's own head, and SGLang's last."""
    about, launchers = bundle.about, [*map(launcher_of, reversed(LAUNCHERS))]
    serve = f"Serve with the {about.best_head} head"
    if not about.sketch and (filler := filler_of(bundle, "blend", about.settings.size)) > MOSTLY:
        say(f"\nThe map is {named(filler)}. Count more text, and only then serve with it:")
    elif not about.sketch:
        say("\nServe with the map and your EAGLE drafter:")
    elif chosen := recall(bundle):
        say(f"\n{chosen}\n`{compare}` decides anew, for your device, prompts and batch.")
        if about.is_best_head(chosen.setting):
            say(f"{serve}{'' if chosen.setting == about.best_head else ', which is that sketch'}:")
            show_commands(chosen)
            return
        _show_changes(chosen)
        say(f"\n{serve} only where that is recommended:")
    else:
        say(f"\nNo setting has been timed on this machine: `{compare}` recommends one.")
        say(f"{serve} where that confirms it:")
    for launcher in launchers:
        say(f"  {launcher.serve_line(bundle)}")
    if not about.sketch:
        say("\nFor the sketch head, which still drafts rare tokens, run `rdk build` with --draft.")


def _show_changes(chosen: Recommendation) -> None:
    if chosen.setting == "full":
        say("To keep the full head, leave the last flag out of the lines below.")
        return
    for line in next(iter(chosen.commands.values()))[:-1]:
        say(f"First: {line}")
    say(f"To serve with {chosen.setting}, replace the last flag of the lines below by:")
    for engine, flags in chosen.flags.items():
        say(f"  {engine:<8}{flags}")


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


def _describe(bundle: Bundle) -> None:
    about = bundle.about
    models, data, vocabulary = about.models, about.data, about.vocabulary
    skipped = f"; {data.skipped:,} bad records skipped" if data.skipped else ""
    facts = {
        "format": f"{about.format}, written by RDK {about.rdk}",
        "hash": bundle.digest,
        "drafter": f"{models.draft} ({models.algorithm})" if models.draft else "none",
        "vocabulary": f"{vocabulary.size:,} ids, tokenizer {vocabulary.fingerprint[:12]}",
        "data": (", ".join(data.sources) or "answers to the built-in prompts") + skipped,
        **({"traffic": "its maps may tell of people's requests"} if about.traffic else {}),
        "maps": f"{about.settings.size:,} ids each",
        "files": ", ".join(about.files),
    }
    show_facts({f"  {name}": fact for name, fact in facts.items()}, 13)


def _own_rows(bundle: Bundle) -> int | None:
    """How many tokens the drafter has, if not all. A merged or older bundle has no `reach`."""
    if (about := bundle.about).reach or not about.sketch:
        return about.reach.rows if about.reach else None
    with (bundle.path / SKETCH).open("rb") as file:  # its header alone, and so without torch
        tensors = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return int(tensors["token_ids"]["shape"][0]) if "token_ids" in tensors else None


def _map_name(bundle: Bundle, by: str) -> str:
    filler = filler_of(bundle, by, size := bundle.about.settings.size)
    ranking = "" if filler > MOSTLY and by == "blend" else _MAPS[by]
    return ", ".join(filter(None, [f"map of {size:,}", ranking, named(filler)]))


def _rows(bundle: Bundle, results: Results, own_rows: int | None) -> list[list[str]]:
    about = bundle.about
    names = {by: _map_name(bundle, by) for by in _MAPS if by in results.heads}
    if own_rows:
        names["full"] = f"full ({own_rows:,} of {about.vocabulary.tokens:,} tokens)"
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
