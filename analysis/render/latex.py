"""A table as LaTeX, in which a user's text stays text."""

import re
import textwrap

import pandas as pd

from analysis.render.formats import is_bold, text_of

_LINES_A_PAGE = 36  # A float can't break, and what runs off the page is lost without an error.
_LETTERS_A_LINE = 36
_SYMBOLS = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", '"': "''", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ",
    "±": r"$\pm$", "−": "$-$", "²": "$^2$", "×": r"$\times$", "≥": r"$\geq$", "≤": r"$\leq$", "–": "--",
    "α": r"$\alpha$", "γ": r"$\gamma$", "ε": r"$\epsilon$", "ρ": r"$\rho$", "τ": r"$\tau$", "Σ": r"$\Sigma$",
    "χ": r"$\chi$", "β": r"$\beta$", "…": "...",
} | {symbol: "\\" + symbol for symbol in "&%$#_{}"}  # fmt: skip
_TRANSLATION = str.maketrans(_SYMBOLS)


def _escaped(text: str) -> str:
    text = re.sub(r"(?<![\w-])-(?=\.?\d)", "−", text).replace("--", "-\0-")
    return text.translate(_TRANSLATION).replace("\0", "{}")


def _wrapped(text: str, width: int, side: str, anchor: str) -> str:
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    body = r" \\ ".join(map(_escaped, lines))
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{body}\end{{tabular}}" if len(lines) > 1 else body


def to_latex(cells: pd.DataFrame, title: str, caption: str, name: str) -> str:
    """Return a table as a float that needs booktabs and graphicx.

    Long text is wrapped, a table that is still too wide is scaled to the line, and a long one is continued.
    """

    def cell(value: object) -> str:
        text = _wrapped(value, _LETTERS_A_LINE, "l", "t") if isinstance(value, str) else _escaped(text_of(value))
        return rf"\textbf{{{text}}}" if is_bold(value) else text

    sides = ["l" if all(isinstance(value, str) for value in column) else "r" for _, column in cells.items()]
    header = [
        _wrapped(heading, max([8, *map(len, map(text_of, column))]), side, "b")
        for (heading, column), side in zip(cells.items(), sides, strict=True)
    ]
    pages: list[list[str]] = [[]]
    room = _LINES_A_PAGE
    for row in ([*map(cell, values)] for values in cells.to_numpy(object)):
        height = 1 + max(text.count(r" \\ ") for text in row)
        if height > room and pages[-1]:
            pages.append([])
            room = _LINES_A_PAGE
        pages[-1].append(" & ".join(row) + r" \\")
        room -= height
    title = _escaped(title)
    label = re.sub(r"[^\w/.-]", "-", name, flags=re.ASCII)
    first = rf"\caption[{title}]{{{title}. {_escaped(caption)}}}\label{{tab:{label}}}"
    later = rf"\addtocounter{{table}}{{-1}}\caption[]{{{title}, continued.}}"
    return "".join(
        "\n".join([
            r"\begin{table}", r"\centering", later if number else first, r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(sides)}}}", r"\toprule", " & ".join(header) + r" \\", r"\midrule",
            *rows, r"\bottomrule", r"\end{tabular}}", r"\end{table}", "",
        ])
        for number, rows in enumerate(pages)
    )  # fmt: skip
