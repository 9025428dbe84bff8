"""HTML: one file, with no script and nothing to fetch."""

import re
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from rdk.evaluate.document import document
from rdk.evaluate.figures import figure_of, plots_of, styled, to_svg
from rdk.evaluate.formats import SIGNATURE
from rdk.evaluate.results import Comparison
from rdk.printing import printable


def render(comparison: Comparison, suffix: str) -> bytes:
    with styled():  # matplotlib escapes the text of its plots
        plots = {
            plot.name: (plot, Markup(to_svg(figure_of([plot], comparison))))
            for plot in plots_of(comparison)
        }
    environment = Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    environment.filters["tokens"] = re.compile(r"(?<=\d)  ").split  # each ends in its count
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    content = dict(comparison=comparison, page=document(comparison), plots=plots)
    return template.render(content, signature=SIGNATURE).encode()
