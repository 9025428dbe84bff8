"""The commands that serve one of a bundle's settings, in each engine."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import structs

from rdk.evaluate.results import Row
from rdk.files import StrPath, real_path
from rdk.serving.engine import LAUNCHERS, Launcher, Options, launcher_of
from rdk.store.bundle import MAPS, Bundle
from rdk.store.manifest import Models


@dataclass(frozen=True)
class Lines:
    bundle: Bundle
    tree: str
    head_files: Mapping[str, StrPath] = field(default_factory=dict)  # by `Row.head`
    map_files: Mapping[str, StrPath] = field(default_factory=dict)  # by `Row.map`
    probs: StrPath | None = None
    sampled: bool = False  # whether the figures are for drafts that are drawn

    def commands(self, row: Row) -> dict[str, list[str]]:
        """A bundle with no drafter leaves the user a DRAFT to fill in."""
        about, (before, token_map) = self.bundle.about, self._map(row)
        stand_in = Models(about.models.target, "DRAFT", "EAGLE")
        models = about.models if about.models.draft else stand_in
        serving = structs.replace(about.serving, tree=self.tree)
        is_stock = row.head in ("full", "pruned")  # an engine has these itself
        options = Options(token_map=token_map) if is_stock else self._options(row)
        return {
            x.NAME: [*before, x.serve_command(models, serving, options, self._sampling(x))]
            for x in _launchers()
        }

    def unsampled(self) -> list[str]:
        """The engines that cannot draw the drafts, though the figures are for that."""
        return [x.NAME for x in _launchers() if self.sampled and not self._sampling(x)]

    def _sampling(self, launcher: Launcher) -> list[str]:
        kind = self.bundle.about.models.algorithm or "EAGLE"
        return launcher.sampling_flags(kind) if self.sampled else []

    def flags(self, row: Row) -> dict[str, str]:
        options = self._options(row)
        return {
            launcher.NAME: ""
            if row.head == "full"
            else shlex.join(launcher.head_flags(options, []))
            for launcher in _launchers()
        }

    def _options(self, row: Row) -> Options:
        method = None if self.bundle.about.is_best_head(row.head) else row.head
        if file := self.head_files.get(row.head):
            method = str(real_path(file))
        probs = str(real_path(self.probs)) if self.probs and row.map else None
        return Options(self.bundle.reference, method, probs, token_map=self._map(row)[1])

    def _map(self, row: Row) -> tuple[list[str], str | None]:
        """The command that writes the row's map, if it needs one, and that map's file."""
        bundle, by = self.bundle, row.map
        if by is None:
            return [], None
        if file := self.map_files.get(by):
            return [], str(real_path(file))
        if row.size == bundle.about.settings.size and MAPS.get(by) in bundle.about.files:
            return [], str(real_path(bundle) / MAPS[by])
        out = f"./{by}-{row.size}.pt"
        cut = ["rdk", "map", bundle.reference, "--by", by, "--size", str(row.size), "--out", out]
        return [shlex.join(cut)], out


def _launchers() -> list[Launcher]:
    return [launcher_of(engine) for engine in reversed(LAUNCHERS)]
