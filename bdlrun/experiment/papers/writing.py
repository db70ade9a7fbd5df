"""A filled-in exhibit as files."""

from pathlib import Path

from bdlrun.core.atomic_files import write_atomically
from bdlrun.core.escaping import for_markdown
from bdlrun.core.wording import NOT_VALID
from bdlrun.experiment.papers.sheet import Sheet
from bdlrun.reporting.tables.markup import LATEX_PREAMBLE, latex_table, latex_text, markdown_table
from bdlrun.runs.files import write_csv


def write_sheet(sheet: Sheet, folder: Path, name: str) -> list[Path]:
    header, rows = sheet.grid()
    title, alignment = sheet.exhibit.title, "ll" + "r" * (len(header) - 2)
    remarks = [*sheet.remarks(), *(f"Warning: {text}" for text in sheet.warnings())]
    as_markdown, as_latex = (
        [[escape(text) for text in line] for line in (header, *rows)]
        for escape in (for_markdown, latex_text)
    )
    paths = [folder / f"{name}.{suffix}" for suffix in ("csv", "md", "tex")]
    write_csv(paths[0], sheet.csv_rows())
    write_atomically(paths[1], markdown_table(title, as_markdown, alignment, remarks))
    write_atomically(
        paths[2], LATEX_PREAMBLE + latex_table(title, as_latex, alignment, remarks, str)
    )
    return paths + _write_figures(sheet, folder, name)


def _write_figures(sheet: Sheet, folder: Path, name: str) -> list[Path]:
    if sheet.exhibit.draw is None:
        return []
    from bdlrun.reporting.figures.canvas import to_svg

    paths = []
    for row, entry in {entry.cell.row: entry for entry in sheet.entries}.items():
        run = entry.runs.finished[0] if entry.runs and entry.runs.finished else None
        caveats = [
            text
            for mark, text in (("s", "not the paper's settings"), ("x", NOT_VALID))
            if mark in entry.marks
        ]
        for part, figure in sheet.exhibit.draw(row, run).items():
            paths.append(folder / f"{name}-{row}-{part}.svg")
            write_atomically(paths[-1], to_svg(figure, ", ".join(caveats)))
    return paths
