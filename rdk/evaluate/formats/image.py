"""The plots alone: in a PDF one to a page, and else one above the other."""

import io

from matplotlib.backends.backend_pdf import PdfPages

from rdk.errors import RdkError
from rdk.evaluate.document import origin, title_of
from rdk.evaluate.figures import figure_of, plots_of, styled
from rdk.evaluate.results import Comparison
from rdk.markup import one_line
from rdk.store.overwrite import BLANK_SEAL, PNG_KEY


def render(comparison: Comparison, suffix: str) -> bytes:
    if not (plots := plots_of(comparison)):
        raise RdkError("; ".join(["there is nothing to plot", *comparison.warnings]))
    facts = "\n".join(f"{name}: {one_line(fact)}" for name, fact in origin(comparison).items())
    title, file = one_line(title_of(comparison)), io.BytesIO()
    with styled(draws_glyphs=suffix != ".svg"):
        if suffix == ".pdf":
            metadata = {
                "Title": title,
                "Subject": facts,
                "Keywords": BLANK_SEAL,
                "CreationDate": None,
            }
            with PdfPages(file, metadata=metadata) as pages:
                for plot in plots:
                    pages.savefig(figure_of([plot], comparison))
        else:
            figure = figure_of(plots, comparison)
            source = f"RDK {comparison.version}, bundle {(comparison.bundle_hash or '?')[:12]}"
            figure.supxlabel(source, x=0.99, ha="right", fontsize=6, color="#777777")
            metadata = {"Title": title, "Description": facts, "Date": None}
            metadata[PNG_KEY if suffix == ".png" else "Identifier"] = BLANK_SEAL
            figure.savefig(file, format=suffix[1:], dpi=200, metadata=metadata)
    return file.getvalue()
