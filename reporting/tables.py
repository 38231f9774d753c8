"""One table as Markdown, LaTeX or CSV. A cell is text, a number, None, or a mean ± std."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from reporting.experiments import Mean
from runtime.cli import two_decimals

Row = dict[str, Any]  # heading -> cell. A table's first row has every heading

LATEX_ESCAPES = str.maketrans({
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "→": r"$\to$",
    "[": "{[}", "]": "{]}", "{": r"\{", "}": r"\}",
    "&": r"\&", "%": r"\%", "$": r"\$", "#": r"\#", "_": r"\_",
})  # fmt: skip
SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
# An underscore inside a word means nothing to Markdown.
MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])")


def text(cell: Any) -> str:
    return " ".join(str(cell).split()) if isinstance(cell, str | int | Mean) else two_decimals(cell)


def value(cell: Any) -> Any:
    return cell.mean if isinstance(cell, Mean) else cell


def escaped(cell: Any) -> str:
    """On one line, and so that Markdown does not read the signs in a class's or a run's name."""
    return MARKDOWN_SIGNS.sub(r"\\\g<0>", text(cell))


def as_markdown(rows: Sequence[Row]) -> str:
    lines = [list(map(escaped, rows[0])), ["---"] + ["--:"] * (len(rows[0]) - 1)]
    lines += [[escaped(row.get(heading)) for heading in rows[0]] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def as_latex(rows: Sequence[Row], label: str, figures: Sequence[str] = ()) -> str:
    """It needs booktabs and graphicx, and shrinks if it is wider than the line. Given `figures`,
    it has only those columns, with the best of each in bold. `label` heads the first column."""
    columns = []
    for heading in ["", *figures] if figures else rows[0]:
        cells = [row.get(heading) for row in rows]
        known = [value(cell) for cell in cells if value(cell) is not None]
        column = [(heading or label).translate(LATEX_ESCAPES)]
        for cell in cells:
            written = text(cell).translate(LATEX_ESCAPES)
            is_best = heading in figures and len(known) > 1 and value(cell) == max(known)
            column.append(rf"\textbf{{{written}}}" if is_best else written)
        columns.append(column)
    head, *body = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
    begin = r"\begin{tabular}{l" + "r" * (len(columns) - 1) + "}"
    lines = [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([SHRINK_TO_FIT, *lines]) + "}\n"


def as_csv(rows: Sequence[Row], label: str) -> str:
    """Numbers have full precision, and each deviation has a column of its own."""
    columns = []
    for heading, first in rows[0].items():
        columns.append([heading or label, *(value(row.get(heading)) for row in rows)])
        if isinstance(first, Mean):
            deviations = [getattr(row.get(heading), "std", None) for row in rows]
            columns.append([f"{heading} std", *deviations])
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    for line in zip(*columns, strict=True):
        writer.writerow(map(escape_formula, line))
    return out.getvalue()


def escape_formula(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) else cell
