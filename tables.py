"""One table as Markdown, LaTeX or CSV. A cell is text, a number, None, or a mean ± std from select_checkpoint."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cli import figure
from select_checkpoint import plus_minus

LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "[": "{[}", "]": "{]}",
} | {sign: f"\\{sign}" for sign in "&%$#_{}"}  # fmt: skip


def text(cell: Any) -> str:
    if isinstance(cell, dict):
        return plus_minus(cell)
    return " ".join(str(cell).split()) if isinstance(cell, str | int) else figure(cell)


def escape_markdown(words: str) -> str:
    """Class and run names stay text. An underscore inside a word means nothing to Markdown."""
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"\\{match[0]}", words)


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def markdown(self) -> str:
        lines = [[escape_markdown(text(cell)) for cell in row] for row in (self.header, *self.rows)]
        lines.insert(1, ["---"] + ["--:"] * (len(self.header) - 1))
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def latex(self) -> str:
        """Needs the booktabs package."""
        escape = str.maketrans(LATEX)
        head, *body = (
            " & ".join(text(cell).translate(escape) for cell in row) + r" \\" for row in (self.header, *self.rows)
        )
        start = r"\begin{tabular}{l" + "r" * (len(self.header) - 1) + "}"
        return "\n".join([start, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])

    def csv(self) -> str:
        """Numbers at full precision, and a deviation in a column of its own."""
        spread = [any(isinstance(row[column], dict) for row in self.rows) for column in range(len(self.header))]
        header = [
            {"mean": name, "std": f"{name} std"} if both else name
            for name, both in zip(self.header, spread, strict=True)
        ]
        out = io.StringIO()
        for row in (header, *self.rows):
            cells = []
            for cell, both in zip(row, spread, strict=True):
                cells += [cell["mean"], cell["std"]] if isinstance(cell, dict) else [cell, None][: 1 + both]
            # A spreadsheet would run text that starts like a formula.
            csv.writer(out, lineterminator="\n").writerow(
                f"'{c}" if isinstance(c, str) and c[:1] in tuple("=+-@") else c for c in cells
            )
        return out.getvalue()
