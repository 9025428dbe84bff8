"""A comparison that can be published: it names files, and not the folders that they lie in."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from rdk.evaluate.results import Comparison

# The folders of a path that starts at the root or the home. Only in quotes can they hold spaces.
_FOLDERS = re.compile(
    r"""(?<=['"])~?/(?:[^/'"]+/)*(?=[^/'"])|(?<![\w./:~'"-])~?/(?:[^\s/'"]+/)*(?=[^\s/])"""
)


def without_folders(comparison: Comparison) -> Comparison:
    names = _short_names(comparison)

    def cut(text: Any) -> Any:
        if not isinstance(text, str):
            return text
        for name in sorted(names, key=len, reverse=True):
            text = text.replace(name, names[name])
        return _FOLDERS.sub("", text)

    chosen = comparison.recommendation
    return replace(
        comparison,
        results=[replace(x, map=cut(x.map), error=cut(x.error)) for x in comparison.results],
        settings={name: cut(value) for name, value in comparison.settings.items()},
        advice=cut(comparison.advice),
        recommended=cut(comparison.recommended),
        warnings=[*map(cut, comparison.warnings)],
        recommendation=chosen and replace(chosen, setting=cut(chosen.setting), commands={}),
        command=cut(comparison.command),
    )


def _short_names(comparison: Comparison) -> dict[str, str]:
    """Of the paths that prose quotes, where nothing shows their ends. They may be relative."""
    settings = comparison.settings
    paths = [str(settings.get(model)) for model in ("target", "draft")]
    paths = [path for path in paths if path.startswith(("/", "."))]
    for source in str(settings.get("source")).split(", "):
        if source.startswith(("/", "~")) or os.path.isdir(source.partition("/")[0]):
            paths.append(source)
    # Maps go by their paths only if two have one name, and must still be told apart.
    maps = {row.map for row in comparison.results if row.map and "/" in row.map}
    shared = os.path.commonpath([Path(path).absolute().parent for path in maps] or [Path("/")])
    names = {path: Path(path).name for path in paths if "/" in path}
    return names | {path: os.path.relpath(path, shared) for path in maps}
