"""What a report says, in the order that it says it. The formats only spell it."""

from dataclasses import dataclass

from rdk.evaluate import columns
from rdk.evaluate.columns import Table
from rdk.evaluate.results import Comparison
from rdk.evaluate.terms import terms

_WIDEST = 5  # columns of categories' figures that fit a page


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    text: str
    tables: list[Table]
    tokens: str = ""  # some of the users', which `text` ends by announcing


@dataclass(frozen=True)
class Document:
    title: str
    sections: list[Section]
    chosen: str | None  # the title of the recommended row
    commands: dict[str, list[str]]
    terms: dict[str, str]
    settings: dict[str, str]  # the origin first


def document(comparison: Comparison) -> Document:
    main = columns.main_table(comparison)
    sections = [Section("results", "Results", columns.explanation(comparison), [main])]
    headers = list(main[0])
    if reach := comparison.reach:
        text = reach.summary() + " Most often out of reach:" * bool(reach.commonest)
        tables = [reach.table()]
        headers += tables[0][0]
        sections.append(Section("reach", "The drafter's reach", text, tables, reach.examples()))
    if tables := _by_category(comparison):
        text = "Retention, in percent, on each category of prompts."
        sections.append(Section("categories", "By category", text, tables))
    if (missed := columns.missed_table(comparison))[1]:
        text = "Tokens that the full head drafted rightly and another head did not."
        sections.append(Section("missed", "Missed tokens", text, [missed]))
    chosen, recommendation = choice_of(comparison), comparison.recommendation
    settings = {name: str(x) for name, x in comparison.settings.items() if x is not None}
    return Document(
        title_of(comparison),
        sections,
        next((row.title for row in comparison.results if row.label == chosen), None),
        recommendation.commands if recommendation else {},
        terms(comparison, headers),
        origin(comparison) | settings,
    )


def title_of(comparison: Comparison) -> str:
    return f"Draft heads for {comparison.settings.get('target')}"


def choice_of(comparison: Comparison) -> str | None:
    """The label of the row that the advice names. Unlike `recommended`, it may be the full head."""
    recommendation = comparison.recommendation
    return recommendation.setting if recommendation else comparison.recommended


def origin(comparison: Comparison) -> dict[str, str]:
    facts = {
        "RDK version": comparison.version,
        "bundle hash": comparison.bundle_hash,
        "command": comparison.command,
    }
    return {name: fact for name, fact in facts.items() if fact}


def _by_category(comparison: Comparison) -> list[Table]:
    """A large sweep takes several tables."""
    header, rows = columns.category_table(comparison)
    parts = [slice(start, start + _WIDEST) for start in range(1, len(header), _WIDEST) if rows]
    return [(["category", *header[x]], [[row[0], *row[x]] for row in rows]) for x in parts]
