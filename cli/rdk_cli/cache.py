"""`rdk cache`."""

from typing import Annotated

from typer import Option

from rdk.store.cache import RECOMMENDATIONS, TRACES, cache_root, limit, sizes, trim
from rdk_cli import options as o
from rdk_cli.console import print_json, say


def command(
    clear: Annotated[bool, Option("--clear", help="Delete all that it holds.")] = False,
    as_json: o.Json = False,
) -> None:
    """Show or clear the cache, which holds hidden states of the prompts that you compared on."""
    most, before = limit(), sum(sizes(TRACES).values())
    for kind in (TRACES, RECOMMENDATIONS) if clear else ():
        trim(kind, 0)
    folder, held = cache_root(), sum(sizes(TRACES).values())
    if as_json:
        print_json({"folder": str(folder), "bytes": held, "limit": most, "freed": before - held})
    elif clear:
        say(f"Cleared {folder}: {(before - held) / 1e6:,.1f} MB of traces.")
    else:
        say(f"{folder} holds {held / 1e6:,.1f} MB of traces, of at most {most / 1e6:,.0f} MB.")
        say("They have the answers to your prompts and their hidden states: --clear deletes them.")
