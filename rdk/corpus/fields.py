"""Taking fields out of a record, in such a way that those never taken can be found afterwards."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rdk.errors import RdkError

# A table or a log may hold these as JSON in a string.
_STRUCTURED = re.compile(
    r"messages|conversations?|turns|history|choices|candidates|tool_calls|function_call|labels"
    r"|\w+_(ids|masks?|body)|request"
)
# These too, but a model may also have written JSON there, so it must look like an API's.
_PERHAPS_STRUCTURED = {"body", "prompt", "input", "response", "output", "completion", "chosen"}
_OF_AN_API = re.compile(
    r'"role": ?"(user|assistant|system|model)"|"from": ?"(human|gpt)"|"finish_?[rR]eason":'
)


@lru_cache(maxsize=4096)
def field_name(key: object) -> str:
    """In snake case, however the file spells it."""
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])|[ -]", "_", str(key).strip()).lower()


def json_or_text(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


@dataclass(frozen=True)
class Names:
    """What the user has said of fields, parts and roles that RDK does not know."""

    ignored: Collection[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)

    def of(self, key: object, path: str = "") -> str | None:
        """The name to read it by, or None if it is to be left out."""
        name = field_name(key)
        if self.ignored and (name in self.ignored or field_name(joined(path, key)) in self.ignored):
            return None
        return self.renamed.get(name, name)


@dataclass
class Visit:
    """The reading of one record."""

    where: str
    category: str
    names: Names
    opened: list["Fields"] = field(default_factory=list)
    wrapped: Sequence[object] = ()  # the records that it holds, if it is only their wrapper

    def error(self, cause: str) -> RdkError:
        return RdkError(f"{self.where}: {cause}")


class Fields:
    """One object of a record. `left` holds what has not been taken, and no nulls."""

    def __init__(self, raw: Mapping[Any, Any], path: str, visit: Visit) -> None:
        self.raw, self.path, self.visit = raw, path, visit
        self.counts: bool | None = None  # whether its text counts, once that is known
        self.left: dict[str, Any] = {}
        for key, value in raw.items():
            if value is not None and (name := visit.names.of(key, path)) is not None:
                if isinstance(value, str) and value[:1] in "[{ " and _holds_json(name, value):
                    value = json_or_text(value)
                if self.left.get(name) and name in visit.names.renamed.values():
                    raise visit.error(f"--rename gives two fields the name {name}: --ignore one")
                self.left[name] = value
        visit.opened.append(self)

    def find(self, names: Collection[str], kind: Any = str | list | dict) -> str | None:
        """The first of `names` that has a value of that kind."""
        for name in names:
            if name in self.left and isinstance(self.left[name], kind):
                return name
        return None

    def take(self, *names: str, kind: Any = str | list | dict) -> tuple[Any, str]:
        """The value of that field, or None, and its path."""
        name = self.find(names, kind)
        return (None, self.path) if name is None else (self.left.pop(name), joined(self.path, name))

    def unread(self) -> Iterator[tuple[str, Any]]:
        """The keys as the record spells them, and their values."""
        for key in self.raw if self.left else ():
            if (name := self.visit.names.of(key, self.path)) in self.left:
                yield key, self.left[str(name)]


def _holds_json(name: str, value: str) -> bool:
    if name in _PERHAPS_STRUCTURED:
        return bool(_OF_AN_API.search(value))
    return bool(_STRUCTURED.fullmatch(name))


def at_path(value: Any, path: str) -> list[tuple[Any, Any]]:
    """The values at a dotted path, each with what holds it. With no index, a list gives all."""
    value, found = json_or_text(value), []
    if isinstance(value, list):
        index, _, rest = path.partition(".")
        if not re.fullmatch(r"-?[0-9]+", index):
            return [pair for item in value for pair in at_path(item, path)]
        found = [(value[int(index)], rest)] if -len(value) <= int(index) < len(value) else []
    elif isinstance(value, Mapping):
        steps = path.split(".")
        by_name = {_bare(key): item for key, item in value.items()}
        for n in range(1, len(steps) + 1):  # a key may have dots of its own
            if (name := _bare(".".join(steps[:n]))) in by_name:
                found = [(by_name[name], ".".join(steps[n:]))]
    for item, rest in found:
        return at_path(item, rest) if rest else [(item, value)] * (item is not None)
    return []


def _bare(key: object) -> str:
    return field_name(key).replace("_", "")
