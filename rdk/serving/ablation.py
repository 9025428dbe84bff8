"""The rows of `rdk bench --ablate`, and what each asks of the engine."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rdk.arguments import one_of
from rdk.drafters.kinds import KINDS
from rdk.errors import RdkError
from rdk.evaluate.filler import filler_of
from rdk.evaluate.results import Row
from rdk.files import StrPath, real_path
from rdk.heads.registry import HEADS, head_class
from rdk.serving.engine import AUTO, Launcher, Options
from rdk.store.bundle import MAPS, PROBS, Bundle
from rdk.store.manifest import Models, Serving

FULL = "full"  # the engine's own head
PLAIN = "plain"  # no speculation
_USUAL = ["pruned", "prior", "sketch", "boosted", PLAIN]
_NO_BUNDLE = {FULL: Options(), AUTO: Options(AUTO), PLAIN: None}  # the rows that need none
# For a head that is named with no map. The other heads that take one get the recommended map.
_ITS_MAPS = {"pruned": ("freq", "var", "blend"), "prior": ("freq", "var")}


class Entrant(NamedTuple):
    row: Row
    options: Options | None  # None for no speculation

    def flags(self, launcher: Launcher, common: Sequence[str]) -> list[str]:
        if self.options is None:
            return launcher.without_drafter(common)
        is_own = self.options == Options()
        return [*common, *([] if is_own else launcher.head_flags(self.options, common))]

    def line(self, launcher: Launcher, bundle: Bundle | None, more: Sequence[str]) -> str:
        """That serves it. `more` are the user's own flags, and with no bundle the models'."""
        options = self.options or Options()
        if bundle is None:
            models, serving = Models(str(launcher.read(more).model)), Serving()
        else:
            models, serving = bundle.about.models, bundle.about.serving
            if options.bundle not in (None, AUTO):
                options = replace(options, bundle=bundle.reference)
        if self.options is None:
            models, more = Models(models.target), launcher.without_drafter(more)
        return launcher.serve_command(models, serving, options, more)

    @property
    def files(self) -> list[str]:
        """Those of the bundle that a stock engine would take unchecked."""
        named = (self.options.token_map, self.options.probs) if self.options else ()
        return [Path(file).name for file in named if file]


def is_auto(bundle: StrPath) -> bool:
    return not isinstance(bundle, Bundle) and Options(os.fspath(bundle)).is_auto


def entrants_for_auto(names: Sequence[str], vocab_size: int) -> list[Entrant]:
    """The full head, and then those named. By default, all that need no bundle."""
    for name in names:
        if name not in _NO_BUNDLE:
            raise RdkError(f"with no bundle, the rows are {', '.join(_NO_BUNDLE)}, not {name!r}")
    chosen = dict.fromkeys([FULL, *(names or _NO_BUNDLE)])
    return [Entrant(Row(name, None, vocab_size), _NO_BUNDLE[name]) for name in chosen]


def entrants(bundle: Bundle, kind: str, names: Sequence[str]) -> list[Entrant]:
    """The full head, and then those named: each HEAD or HEAD:MAP. By default, all the usual."""
    chosen: dict[str, Entrant] = {}
    for name in [FULL, *(names or _USUAL)]:
        found = list(_named(bundle, name))
        causes = [_lack(bundle, kind, entrant) for entrant in found]
        if names and all(causes):
            raise RdkError(f"the row {name} cannot run: {causes[0]}")
        chosen |= {e.row.label: e for e, cause in zip(found, causes, strict=True) if not cause}
    return list(chosen.values())


def _named(bundle: Bundle, name: str) -> Iterator[Entrant]:
    about, (head, _, by) = bundle.about, name.partition(":")
    if not head.endswith(".py"):
        one_of([PLAIN, AUTO, *HEADS], "row", head)
    costs = {key: own.bytes for key, own in about.results.heads.items()} if about.results else {}
    costs |= {"boosted": about.boost.variants[about.boost.kept].bytes} if about.boost else {}
    label, folder = Path(head).stem, str(real_path(bundle))
    if head in (PLAIN, AUTO) or not head_class(head).uses_map:
        if by:
            raise RdkError(f"the row {head} takes no map, so leave out :{by}")
        row = Row(label, None, about.vocabulary.size, costs.get(head))
        yield Entrant(row, _NO_BUNDLE.get(head, Options(folder, head)))
        return
    # From counts alone, the recommended map is the frequency map.
    usual = _ITS_MAPS.get(head, ["blend"]) if MAPS["var"] in about.files else ["freq"]
    for ranking in [one_of(MAPS, "map", by)] if by else usual:
        file = f"{folder}/{MAPS[ranking]}"
        options, cost = {
            "pruned": (Options(token_map=file), costs.get(ranking)),
            "prior": (Options(token_map=file, probs=f"{folder}/{PROBS}"), costs.get("full")),
        }.get(head, (Options(folder, head, token_map=file), None))
        filler = filler_of(bundle, ranking, about.settings.size)
        yield Entrant(Row(label, ranking, about.settings.size, cost, filler=filler), options)


def _lack(bundle: Bundle, kind: str, entrant: Entrant) -> str | None:
    about, row = bundle.about, entrant.row
    if row.head == AUTO and not is_auto(AUTO):
        return f"the engine would take the bundle in ./{AUTO} for it"
    if row.map and kind in KINDS and KINDS[kind].own_rows:
        return f"an {kind} head has rows of its own, and takes no map"
    if row.head in HEADS and (needs := HEADS[row.head].needs) and not getattr(about, needs):
        return f"{bundle.path} was built with no {row.head} head"
    missing = [file for file in entrant.files if file not in about.files]
    return f"{bundle.path} was built with no {missing[0]}" if missing else None
