"""A table for booktabs that fits the width of the text around it."""

import numpy as np
import pandas as pd

_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$", "–": "--"}
)
# How many characters of each size fill a line of LaTeX's own article class.
_LINES = {r"\small": 68, r"\footnotesize": 76, r"\scriptsize": 82, r"\tiny": 96}


def as_latex(table: pd.DataFrame) -> str:
    """A table that is too wide gets columns that wrap, in the largest type in which its longest words fit."""
    rows = [[str(cell) for cell in row] for row in [table.columns, *table.to_numpy()]]
    whole = np.array([[len(cell) for cell in row] for row in rows]).max(0) + 3
    words = np.array([[max(map(len, cell.split()), default=0) for cell in row] for row in rows]).max(0) + 3
    size = next((name for name, line in _LINES.items() if words.sum() <= line), r"\tiny")
    columns, start = "l" * len(whole), ""
    if whole.sum() > _LINES[size]:
        widths = words + max(0, _LINES[size] - words.sum()) * (whole - words) / max(1, (whole - words).sum())
        shares = np.floor(1000 * widths / widths.sum()) / 1000
        columns, start = "".join(rf"p{{\dimexpr{share:g}\linewidth-2\tabcolsep}}" for share in shares), r"\raggedright "
    header, *body = (" & ".join(start + cell.translate(_LATEX) for cell in row) + r" \tabularnewline" for row in rows)
    opening = rf"{{{size}\setlength{{\tabcolsep}}{{3pt}}\noindent\begin{{tabular}}{{{columns}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", "\\end{tabular}}\n"])
