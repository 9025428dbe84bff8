"""LaTeX: floats to `\\input`, which compile with any engine and need no package."""

import re
import unicodedata

from rdk.evaluate.columns import Table
from rdk.evaluate.document import document
from rdk.evaluate.formats import SIGNATURE
from rdk.evaluate.results import Comparison
from rdk.markup import one_line

_SYMBOLS = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"\\texttt{{\\char{ord(char)}}}" for char in '"`'},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
    "µ": r"$\mu$",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030c\u0327", "`'^~\"vc", strict=True))

# Inside each float, so that they leave the paper's own commands alone.
_FALLBACKS = r"""\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}
\providecommand{\bottomrule}{\hline}\providecommand{\resizebox}[3]{#3}"""
_CHARACTER = r"""\providecommand{\rdkchar}[2]{\ifdefined\Umathcode
  \iffontchar\font"#1 #2\else[U+#1]\fi\else[U+#1]\fi}"""


def render(comparison: Comparison, suffix: str) -> bytes:
    content = document(comparison)
    lines = [f"% {SIGNATURE}"]
    lines += ["% With booktabs and graphicx, the tables get rules and fit the page."]
    lines += [f"% {name}: {one_line(fact)}" for name, fact in content.settings.items()]
    warnings = [f"Warning: {warning}." for warning in comparison.warnings]
    for section in (own for own in content.sections if own.name != "missed"):
        is_main = section.name == "results"
        lead = [f"{content.title}.", comparison.advice, *warnings] if is_main else []
        caption = " ".join(filter(None, [*lead, section.text, section.tokens]))
        for index, table in enumerate(section.tables):
            label = f"tab:rdk-{section.name}" + f"-{index + 1}" * bool(index)
            lines += ["", *_float(table, caption, label, content.chosen if is_main else None)]
    if any(r"\rdkchar" in line for line in lines if not line.startswith("%")):
        lines.insert(lines.index(""), _CHARACTER)
    return ("\n".join(lines) + "\n").encode()


def _float(table: Table, caption: str, label: str, chosen: str | None) -> list[str]:
    def line(row: list[str]) -> str:
        first, *others = map(escaped, row)
        if row[0] == chosen:
            first = rf"\textbf{{{first}}}"
        guard = "{}" * first.lstrip().startswith(("[", "*"))  # or the line before would take it
        return " & ".join([guard + first, *others]) + r" \\"

    header, rows = table
    return [
        r"\begin{table*}",
        _FALLBACKS,
        r"\centering\small",
        rf"\caption{{{escaped(caption)}}}",
        rf"\label{{{label}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        *[r"\toprule", line(header), r"\midrule", *map(line, rows), r"\bottomrule"],
        r"\end{tabular}}",
        r"\end{table*}",
    ]


def escaped(text: str) -> str:
    spelt = re.sub("(?<= ) ", r"\\ ", "".join(map(_character, one_line(text))))
    return re.sub(r"([-',])(?=\1)", r"\1{}", spelt)  # no ligatures: --size keeps both hyphens


def _character(char: str) -> str:
    if char in _SYMBOLS or char.isascii():
        return _SYMBOLS.get(char, char)
    letter, accent = (parts := unicodedata.normalize("NFD", char))[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    return rf"\rdkchar{{{ord(char):04X}}}{{{char}}}"
