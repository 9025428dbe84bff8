"""What a bundle holds, what it measured, and how to serve with it."""

import os
from typing import Any

import rdk
from rdk_cli.console import say, show_table

_MAPS = {"freq": "by frequency", "var": "by variance", "blend": "recommended"}


def summarise(bundle: "rdk.Bundle", *, details: bool = False) -> None:
    from rdk.bundle import MAPS, PROBS, VARIANCE, verify
    from rdk.sglang.launch import serve_line

    if os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK", "0") != "0":
        return
    manifest = bundle.manifest
    models, results = manifest["models"], manifest["results"]
    say(f"{bundle.path}: {models['target']}, {manifest['data']['tokens']:,} tokens")
    if details:
        _describe(manifest)
    if results:
        show_table(["head", "bytes read", "of full", "retention"], _rows(manifest))
        how = "" if manifest["sketch"] else ", with the target as its own drafter"
        how = how if results["against"] == "target" else ", as agreement with the full head"
        say(f"Retention is measured on {results['positions']:,} held-out positions{how}.")
    if missing := [
        name for name in (MAPS["var"], PROBS, VARIANCE) if name not in manifest["files"]
    ]:
        say(f"{', '.join(missing)} need the target's probabilities: `rdk build MODEL` makes them.")

    verify(bundle)
    if manifest["sketch"]:
        say(f"\nServe with the sketch head:\n  {serve_line(bundle)}")
    else:
        say(f"\nServe with the map and your EAGLE drafter:\n  {serve_line(bundle)}")
        say("\nFor the sketch head, which still drafts rare tokens, run `rdk build` with --draft.")


def _describe(manifest: dict[str, Any]) -> None:
    models, data, vocabulary = manifest["models"], manifest["data"], manifest["vocabulary"]
    skipped = f"; {data['skipped']:,} bad records skipped" if data["skipped"] else ""
    facts = {
        "format": f"{manifest['format']}, written by RDK {manifest['rdk']}",
        "drafter": f"{models['draft']} ({models['algorithm']})" if models["draft"] else "none",
        "vocabulary": f"{vocabulary['size']:,} ids, tokenizer {vocabulary['fingerprint'][:12]}",
        "data": (", ".join(data["sources"]) or "answers to the built-in prompts") + skipped,
        "maps": f"{manifest['settings']['size']:,} ids each",
        "files": ", ".join(manifest["files"]),
    }
    for name, fact in facts.items():
        say(f"  {name:<11}{fact}")


def _rows(manifest: dict[str, Any]) -> list[list[str]]:
    heads, sketch = manifest["results"]["heads"], manifest["sketch"]
    names = {by: f"map of {manifest['settings']['size']:,}, {name}" for by, name in _MAPS.items()}
    if sketch:
        names["sketch"] = "sketch: rank {rank}, {hot} hot, {candidates} candidates".format(**sketch)
    return [
        [
            names.get(name, name),
            f"{row['bytes'] / 1e6:,.2f} MB",
            f"{row['bytes'] / heads['full']['bytes']:.3f}",
            "n/a" if row["retention"] is None else f"{row['retention']:.1f}%",
        ]
        for name, row in heads.items()
    ]
