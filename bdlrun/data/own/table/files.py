"""The one way from a file to a table: for training, for `predict` and for scoring."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from bdlrun.core.wording import counted, listed
from bdlrun.data.own.table import delimited, formats, text, workbook
from bdlrun.data.own.table.cells import Row, Rows, as_text, counts_up, key, quoted, tidy
from bdlrun.data.own.table.header import Header, filled_width, find_header, sample, usual
from bdlrun.data.own.table.numbers import readings
from bdlrun.data.own.table.options import FileOptions
from bdlrun.data.own.table.table import Table
from bdlrun.errors import UsageError

_NUMBER_WITH_A_COMMA = re.compile(r"\W{0,2}\d+(?:(?:\.\d{3})*,\d+|,\d{3}\.\d+)\W{0,2}")


def open_table(path: Path, wanted: Collection[str], options: FileOptions) -> Table:
    """`wanted` are names of columns. They show the right sheet, separator and header."""
    form = formats.file_format(path)
    if form in ("xlsx", "xls", "ods"):
        return _open_sheet(path, form == "xlsx", wanted, options)
    if form == "text":
        return _open_text(path, wanted, options)
    names, rows = {
        "Parquet": lambda: formats.read_parquet(path),
        "Stata": lambda: formats.read_stata(path),
        "ARFF": lambda: formats.read_arff(path, options),
        "LIBSVM": lambda: formats.read_libsvm(path, wanted),
    }[form]()
    return Table(str(path), names, rows, options, [f"Read {path.name} as {form}."])


def open_like(path: Path, names: Collection[str], by_position: bool, options: FileOptions) -> Table:
    """More rows for a training file with these names. It needs a header if that file had one."""
    if by_position:
        return open_table(path, (), options)
    table = open_table(path, names, replace(options, header="true"))
    return replace(table, advice="Correct the name, or add a row of column names.")


def _open_text(path: Path, wanted: Collection[str], options: FileOptions) -> Table:
    encoding = text.text_encoding(path, options)
    lines = partial(text.text_lines, path, encoding, options)
    separator = delimited.find_separator(path, lines, wanted)
    rows = partial(delimited.text_rows, path, lines, separator)
    if not (top := list(sample(rows()))):
        raise UsageError(f"{path} is empty. Give a table with some rows.")
    are_quoted = all(line.startswith('"') for line in delimited.lines_of(lines, top[-2:]))
    if are_quoted or not wanted or not _may_have_stray_separators(top, separator, lines):
        _align_names(top, are_quoted)
    header = find_header(top, wanted, options.header)
    # Rows may end in a separator that the header lacks, but a stray one would shift the cells.
    widest = max((filled_width(cells) for _, cells in header.below), default=0)
    least = filled_width(header.names) if header.is_named else min(widest, len(header.names))
    lengths = {len(header.names), least, max(least, usual(len(c) for _, c in header.below))}
    form = f"{encoding.upper()} text separated by {delimited.SEPARATORS[separator]}"
    return replace(
        _table(path, form, rows, header, lengths, options),
        prefers_points=separator in ", ",
        plain=partial(delimited.plain_numbers, lines, separator, header.start),
    )


def _may_have_stray_separators(rows: list[Row], separator: str, lines: delimited.Lines) -> bool:
    """Whether each row could owe a cell to a comma inside a number or a phrase."""
    if separator != ",":
        return False
    width = usual(len(cells) for _, cells in rows)
    full = [row for row in rows if len(row[1]) == width]
    columns = zip(*(map(as_text, cells) for _, cells in full), strict=True)
    return all(", " in line for line in delimited.lines_of(lines, full)) or any(
        all(map(_NUMBER_WITH_A_COMMA.fullmatch, map("{},{}".format, left, right)))
        for left, right in pairwise(columns)
    )


def _align_names(rows: list[Row], are_quoted: bool) -> None:
    """NumPy writes a hash before the names, and R none for its column of row names.

    `are_quoted` is about the first cells of the rows, which R puts in quotes unless told not to.
    """
    width = usual(filled_width(cells) for _, cells in rows[1:])
    for index, ((_, cells), (_, after)) in enumerate(pairwise(rows)):
        firsts = [as_text(below[0]) for _, below in rows[index + 1 :]]
        is_title = not any(map(readings, after)) and any(map(readings, rows[-1][1]))
        if not is_title and cells[0] == "#" and filled_width(cells) == width + 1:
            del cells[0]
        elif not is_title and 1 < filled_width(cells) == width - 1:
            numbers = [as_text(cell) for cell in cells if readings(cell)]
            has_fractions = any("." in first and readings(first) for first in firsts)
            are_row_names = len(set(firsts)) == len(firsts) and (are_quoted or not has_fractions)
            # With numbers it is likelier a row that lacks a cell, unless row numbers follow.
            are_names = not numbers or (counts_up(firsts) and "".join(numbers).isdecimal())
            if are_row_names and are_names:
                cells.insert(0, "")
        if filled_width(cells) == width:
            return


def _open_sheet(path: Path, is_xlsx: bool, wanted: Collection[str], options: FileOptions) -> Table:
    """The sheet that was asked for, else the only one with the wanted columns."""
    whole = {} if is_xlsx else workbook.whole_sheets(path)
    samples = {name: list(sample(rows)) for name, rows in whole.items()} or workbook.samples(path)
    headers, ranks = {}, {}
    for name, top in samples.items():
        if top and key(name) == key(options.sheet or name):
            width = max(filled_width(cells) for _, cells in top)
            even = [(number, (cells + [""] * width)[:width]) for number, cells in top]
            headers[name] = find_header(even, wanted, options.header)
            ranks[name] = len({*map(key, wanted)} & {*map(key, headers[name].names)}), width > 1
    if not headers:
        raise UsageError(
            f"{path} has no sheet {quoted(options.sheet or 'at all')}, or it is empty. Its sheets "
            f"are {listed(map(quoted, samples), 20)}. Fill one in, or choose another."
        )
    sheet, *others = (name for name in ranks if ranks[name] == max(ranks.values()))
    if others and (ranks[sheet][0] or not wanted):
        raise UsageError(
            f"Several sheets of {path} have the columns: {listed(map(quoted, [sheet, *others]))}. "
            f"{options.remedy(options.sheet_key, 'NAME')}"
        )
    rows: Rows = partial(workbook.sheet_rows, path, sheet) if is_xlsx else whole[sheet].__iter__
    if not options.verbatim:
        spans = workbook.merged_spans(path, sheet, is_xlsx)
        rows = partial(workbook.filled_down, rows, spans, headers[sheet].start)
    table = _table(path, f"sheet {quoted(sheet)}", rows, headers[sheet], None, options)
    return replace(table, prefers_points=False)


def _table(
    path: Path,
    form: str,
    rows: Rows,
    header: Header,
    lengths: set[int] | None,
    options: FileOptions,
) -> Table:
    if header.is_named is None:
        raise UsageError(
            f"Row {header.number} of {path} could hold column names or values. "
            f"{options.remedy('header', 'true', 'false')}"
        )
    names = [tidy(cell) for cell in header.names[: filled_width(header.names)]]
    for number, cells in header.above:
        if 2 < filled_width(cells) == len(names) <= 2 * sum(map(bool, map(readings, cells))):
            raise UsageError(
                f"Row {number} of {path} holds values, above the column names in row "
                f"{header.number}. Move the names to the top, or remove the rows above them."
            )
    if not header.is_named:
        top = f"with no header, from row {header.number}. Its columns are numbered from 1"
        advice = "It has no header, so give a column's number. If row {} holds names, add {}."
    else:
        top = f"with the column names in row {header.number}"
        advice = "Correct the name. If row {} holds values and not names, add {}."
    option = options.spelling.format("header", "false" if header.is_named else "true")
    above = [quoted(" ".join(map(as_text, cells)).strip()) for _, cells in header.above]
    skipped = f" Skipped above it: {listed(above, 3)}." if above else ""
    notes = [f"Read {path.name} as {form}, {top}.{skipped}"]
    body = partial(_body, rows, header, lengths, path, notes)
    return Table(
        str(path),
        names,
        body,
        options,
        notes,
        is_numbered=not header.is_named,
        advice=advice.format(header.number, option),
    )


def _body(
    all_rows: Rows, header: Header, lengths: set[int] | None, path: Path, notes: list[str]
) -> Iterator[Row]:
    """`lengths` are those that a row of text may have. A workbook's rows can have any."""
    names, start = header.names, header.start
    width, rows, last = filled_width(names), 0, start
    gaps, unnamed, blank = [i for i in range(width) if names[i] == ""], set(), []
    for number, cells in all_rows():
        if number < start:
            continue
        filled = filled_width(cells)
        if not filled:
            blank.append(number)
            continue
        if lengths is not None and (len(cells) not in lengths or filled > len(names)):
            raise UsageError(
                f"Row {number} of {path} has {counted(len(cells), 'cell')}, and the table has "
                f"{counted(len(names), 'column')}. Put quotes around cells that hold the "
                "separator, write NA for a missing value, and remove lines that are not part of "
                "the table. If the first column holds row names, give it a name in the header."
            )
        cells += [""] * (width - len(cells))
        if gaps or filled > width:
            unnamed |= {i + 1 for i in (*gaps, *range(width, filled)) if cells[i] != ""}
        rows, last = rows + 1, number
        yield number, cells
    if not rows:
        raise UsageError(f"{path} has no rows below its column names in row {start - 1}. Add some.")
    inside = sum(number < last for number in blank)
    found = [f"Skipped {counted(inside, 'blank row')} inside {path.name}."] if inside else []
    if unnamed:
        found.append(f"Left out for want of a name: column {listed(sorted(unnamed))}.")
    notes += [note for note in found if note not in notes]
