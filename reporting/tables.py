"""One table as Markdown, LaTeX or CSV. A cell is text, a number, None, or a mean ± std."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from reporting.experiments import Mean
from runtime.cli import two_decimals

LATEX_ESCAPES = str.maketrans({
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$",
    "→": r"$\to$",
    "[": "{[}", "]": "{]}", "{": r"\{", "}": r"\}",
    "&": r"\&", "%": r"\%", "$": r"\$", "#": r"\#", "_": r"\_",
})  # fmt: skip
SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
# An underscore inside a word means nothing to Markdown.
MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])")


def text(cell: Any) -> str:
    if isinstance(cell, str | int | Mean):
        return " ".join(str(cell).split())
    return two_decimals(cell)


def escape_markdown(words: str) -> str:
    """Keep Markdown from reading the signs in a class's or a run's name."""
    return MARKDOWN_SIGNS.sub(r"\\\g<0>", words)


def escape_formula(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell


def best_rows(cells: Sequence[Any]) -> list[int]:
    """Return the rows with the highest figure, if there are several to compare."""
    values = [cell.mean if isinstance(cell, Mean) else cell for cell in cells]
    known = [value for value in values if value is not None]
    return [row for row, value in enumerate(values) if len(known) > 1 and value == max(known)]


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    for_paper: Sequence[str] = ()  # if given, LaTeX has only these figures, with the best in bold

    @classmethod
    def of(cls, rows: Sequence[dict[str, Any]]) -> "Table":
        """Make a table from dicts of heading to cell. The first must have every heading."""
        header = list(rows[0]) if rows else []
        return cls(header, [list(map(row.get, header)) for row in rows])

    def markdown(self) -> str:
        lines = []
        for row in (self.header, *self.rows):
            lines.append([escape_markdown(text(cell)) for cell in row])
        lines.insert(1, ["---"] + ["--:"] * (len(self.header) - 1))
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def latex(self) -> str:
        """The table needs booktabs and graphicx. It shrinks if it is wider than the line."""
        columns: list[list[str]] = []
        for heading, *cells in zip(self.header, *self.rows, strict=True):
            if columns and self.for_paper and heading not in self.for_paper:
                continue
            texts = [text(cell).translate(LATEX_ESCAPES) for cell in (heading, *cells)]
            for row in best_rows(cells) if heading in self.for_paper else []:
                texts[1 + row] = rf"\textbf{{{texts[1 + row]}}}"
            columns.append(texts)
        head, *body = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
        begin = r"\begin{tabular}{l" + "r" * (len(columns) - 1) + "}"
        lines = [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        return "\n".join([SHRINK_TO_FIT, *lines]) + "}\n"

    def csv(self) -> str:
        """Numbers have full precision, and each deviation has a column of its own."""
        columns: list[list[Any]] = []
        for heading, *cells in zip(self.header, *self.rows, strict=True):
            means = [cell.mean if isinstance(cell, Mean) else cell for cell in cells]
            columns.append([heading, *means])
            if any(isinstance(cell, Mean) for cell in cells):
                deviations = [cell.std if isinstance(cell, Mean) else None for cell in cells]
                columns.append([f"{heading} std", *deviations])
        out = io.StringIO()
        writer = csv.writer(out, lineterminator="\n")
        for row in zip(*columns, strict=True):
            writer.writerow(map(escape_formula, row))
        return out.getvalue()
