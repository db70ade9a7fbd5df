"""A table as Markdown or LaTeX. Its lines, the header first, come already escaped."""

from collections.abc import Callable, Sequence

from bdlrun.core.escaping import for_latex, for_markdown
from bdlrun.reporting.tables.notes import in_print

LATEX_PREAMBLE = r"""% Needs \usepackage{booktabs}. With graphicx, a wide table shrinks to fit.
\providecommand{\resizebox}[3]{#3}
"""


def markdown_table(
    title: str, lines: Sequence[Sequence[str]], alignment: str, remarks: Sequence[str]
) -> str:
    rule = [{"l": ":--", "r": "--:"}[side] for side in alignment]
    body = [f"| {' | '.join(cells)} |" for cells in (lines[0], rule, *lines[1:])]
    notes = [f"- {for_markdown(text)}" for text in remarks]
    return "\n".join([f"## {for_markdown(title)}", "", *body, "", *notes, ""])


def latex_text(text: str) -> str:
    return for_latex(text).replace("±", r"$\pm$").replace("†", r"$^\dagger$")


def latex_table(
    title: str,
    lines: Sequence[Sequence[str]],
    alignment: str,
    remarks: Sequence[str],
    wording: Callable[[str], str | None] = in_print,
) -> str:
    """A remark that has no `wording` for print follows the table as a comment."""
    head, *body = (" & ".join(cells) + r" \\" for cells in lines)
    parts = [r"\begin{table}", r"\centering", r"\footnotesize", rf"\caption{{{latex_text(title)}}}"]
    parts += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    parts += [rf"\begin{{tabular}}{{{alignment}}}"]
    parts += [r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}}"]
    printed = map(latex_text, filter(None, map(wording, remarks)))
    parts += [r"\par\smallskip\raggedright", *printed, r"\end{table}"]
    parts += [f"% {latex_text(text)}" for text in remarks if not wording(text)]
    return "\n".join([*parts, ""])
