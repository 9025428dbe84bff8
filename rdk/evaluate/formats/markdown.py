"""Markdown, with GitHub's tables."""

from collections.abc import Callable, Mapping

from rdk.evaluate.columns import Table
from rdk.evaluate.document import document
from rdk.evaluate.formats import SIGNATURE
from rdk.evaluate.results import Comparison
from rdk.markup import code_span, fenced, markdown


def render(comparison: Comparison, suffix: str) -> bytes:
    content = document(comparison)
    parts = [f"<!-- {SIGNATURE} -->", f"# {markdown(content.title)}"]
    parts += [markdown(comparison.advice)]
    parts += [f"> Warning: {markdown(warning)}" for warning in comparison.warnings]
    for engine, lines in content.commands.items():
        parts += [f"With {markdown(engine)}:", fenced("\n".join(lines))]
    for section in content.sections:
        parts += [f"## {section.title}", markdown(f"{section.text} {section.tokens}".strip())]
        parts += [_table(table, content.chosen, section.name) for table in section.tables]
    parts += ["## Terms", _list(content.terms, markdown)]
    parts += ["## Settings", _list(content.settings, code_span)]
    return ("\n\n".join(filter(None, parts)) + "\n").encode()


def _table(table: Table, chosen: str | None, section: str) -> str:
    header, *rows = ([markdown(cell) for cell in row] for row in (table[0], *table[1]))
    for row, (first, *_) in zip(rows, table[1], strict=True):
        row[0] = f"**{row[0]}**" if (section, first) == ("results", chosen) else row[0]
    rule = [":--", *[":--" if section == "missed" else "--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _list(facts: Mapping[str, str], spelt: Callable[[str], str]) -> str:
    return "\n".join(f"- **{markdown(name)}:** {spelt(fact)}" for name, fact in facts.items())
