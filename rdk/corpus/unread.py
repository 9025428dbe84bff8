"""Telling text from labels, and finding the text that a layout left unread."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from rdk.corpus.documents import Document, texts_of
from rdk.corpus.fields import Fields, Names, Visit, field_name, is_ids, joined
from rdk.corpus.findings import Findings, Use

_MOST = 64  # paths to remember: the keys of an object may be data
# Known, and not what the model wrote. The line that names the layout lists those with text.
_SET_ASIDE = re.compile(
    "rejected|non_preferred_output|reference|tools|functions|tool_choice|(response_)?format|user"
    "|sampling_params|generation_config|safety_settings|stop(_sequences?)?|usage|headers|error"
    "|(prompt_)?logprobs(_result)?|meta_info|annotations|citations|grounding_metadata"
    "|special_tokens_mask|token_type_ids|matched_stop|include|instructions"
)
_ABOUT_THE_RECORD = re.compile(r"(^|[._])(meta_?(data)?|configs?)(\.|$)", re.IGNORECASE)
_LABEL = re.compile(
    r"(^|_)((uu|u|r)?ids?|key|(file)?name|model|category|lang(uage)?|url|uri|path|type|role|source"
    r"|status|(finish|stop|done)_reason|dataset|split|version|date|time(stamp)?|created|at|hash|method"
    r"|object|event|fingerprint|tier|signature|licen[sc]e|country|state|effort|detail|phase"
    r"|topic|domain|subject|subset|task|tags?|labels?|author|difficulty|provider|backend"
    r"|engine|region|level|operation|user_agent|truncation|verbosity|retention)$"
)
_PROSE = re.compile(r"[^\W\d_][^\s\w]*\s+\S|\S\s+[^\s\w]*[^\W\d_]|[^\W\0-\x7f]")
_OF_TOKENS = re.compile(r"(token|out|answer|resp|gen|compl|target)\w*_ids$|tokens$|masks?$")


@lru_cache(maxsize=4096)
def names_a_label(key: object) -> bool:
    return bool(_LABEL.search(field_name(key)))


@lru_cache(maxsize=4096)
def _is_set_aside(key: object) -> bool:
    return bool(_SET_ASIDE.fullmatch(field_name(key)))


def is_label(key: object, value: str) -> bool:
    """Such a name over a whole sentence is a label no longer."""
    return names_a_label(key) and (
        not is_prose(value) or (len(value) < 64 and value.count(" ") < 5)
    )


def is_prose(value: object) -> bool:
    """Several words, a script without spaces, or token ids."""
    return not isinstance(value, str) or bool(_PROSE.search(value, 0, 4096))


def texts_in(key: object, value: Any, path: str, names: Names) -> Iterator[tuple[str, Any]]:
    """The strings and token ids at or under a field, each with its path. None is a label."""
    if isinstance(value, str):
        if value.strip() and not is_label(key, value):
            yield joined(path, key), value
    elif isinstance(value, Mapping):
        inner = joined(path, key)
        for name, item in value.items():
            if names.of(name, inner) is not None and not _is_set_aside(name):
                yield from texts_in(name, item, inner, names)
    elif isinstance(value, list) and value:
        if not isinstance(value[0], int | float):
            for item in value:
                yield from texts_in(key, item, path, names)
        elif _OF_TOKENS.search(field_name(key)) and is_ids(value):
            yield joined(path, key), value


def report_unread(visit: Visit, read: list[Document], use: Use | None, findings: Findings) -> None:
    """Unread text is an error where it may be what should count, and else a warning."""
    has_prompt = use is Use.REQUESTS and not isinstance(read[0].content, str)
    for fields in visit.opened:
        for key, value in fields.unread():
            texts = texts_in(key, value, fields.path, visit.names)
            if _is_set_aside(key):
                if key not in findings.set_aside and any(is_prose(text) for _, text in texts):
                    findings.set_aside[key] = None
                continue
            for path, text in texts:
                nested = path != joined(fields.path, key)
                suspect = not has_prompt and _is_suspect(fields, path, text, nested, use)
                # A lone word is most likely a label, unless it stands where an answer would.
                grave = suspect and is_prose(text)
                if not grave and (path in findings.unread or len(findings.unread) >= _MOST):
                    continue
                if not (is_prose(text) or (suspect and not nested)) or _repeats(text, read):
                    continue
                if grave:
                    raise visit.error(
                        f"{path} could hold text, and was not read: --column {path} reads it "
                        f"alone, --rename {key}=NAME reads it as a known field, and --ignore "
                        f"{path} leaves it out"
                    )
                findings.unread[path] = visit.where


def _is_suspect(fields: Fields, path: str, text: object, nested: bool, use: Use | None) -> bool:
    if _ABOUT_THE_RECORD.search(path):
        return False
    if fields.counts is not None:
        return fields.counts
    return nested or use is Use.PROMPTS or (use is Use.IDS and isinstance(text, list))


def _repeats(text: object, read: list[Document]) -> bool:
    """As a "prompt" beside the messages does."""
    parts = (part for document in read for part in texts_of(document) if isinstance(part, str))
    return isinstance(text, str) and any(text.strip() in part for part in parts)


def choices_in(record: Mapping[Any, Any]) -> str:
    """What `--column` could name, for an error: the paths with prose first."""
    found = [pair for key, value in record.items() for pair in texts_in(key, value, "", Names())]
    paths = [path for path, _ in sorted(found, key=lambda pair: not is_prose(pair[1]))]
    return ", ".join(list(dict.fromkeys([*paths, *map(str, record)]))[:16]) or "its fields"
