"""The HTML report: one file, with no script and nothing to fetch."""

from pathlib import Path

from jinja2 import Environment
from markupsafe import Markup

from rdk.evaluate import columns, plots
from rdk.evaluate.results import Comparison
from rdk.files import StrPath, save_bytes
from rdk.printing import printable


def write_report(comparison: Comparison, out: StrPath) -> None:
    """Write the tables and plots of what `compare` or `ablate` found."""
    categories = len(comparison.results[0].categories)
    drawn = {
        "cost": plots.plot(plots.retention_against_cost, comparison),
        "coverage": plots.plot(plots.coverage_against_size, comparison, 3.2),
        "categories": plots.plot(plots.by_category, comparison, min(1.6 + 0.6 * categories, 40)),
    }
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    template = Path(__file__).with_name("report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        comparison=comparison,
        explanation=columns.explanation(comparison),
        main=columns.main_table(comparison),
        categories=columns.category_table(comparison),
        missed=columns.missed_table(comparison),
        plots={name: Markup(svg) for name, svg in drawn.items()},  # matplotlib escapes their text
    )
    save_bytes(page.encode(), Path(out))
