"""The one way from a file to a table: for training, for `predict` and for scoring."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from bdlrun.data.own.table import delimited, formats, text, workbook
from bdlrun.data.own.table.cells import Row, as_text, key, quoted, tidy
from bdlrun.data.own.table.header import SAMPLED_ROWS, Header, filled_width, find_header, usual
from bdlrun.data.own.table.numbers import readings
from bdlrun.data.own.table.options import FileOptions
from bdlrun.data.own.table.table import Table
from bdlrun.errors import UsageError
from bdlrun.support.wording import counted, listed

Rows = Callable[[], Iterator[Row]]


def open_table(path: Path, wanted: Collection[str], options: FileOptions) -> Table:
    """`wanted` are names of columns. They show the right sheet, separator and header."""
    form = formats.file_format(path)
    if form in ("xlsx", "xls"):
        return _open_sheet(path, form == "xls", wanted, options)
    notes = [f"Read {path.name} as {form}."]
    if form == "LIBSVM":
        sparse = formats.SparseRows(path, wanted)
        return Table(str(path), sparse.names, sparse, options, notes)
    encoding = text.text_encoding(path, options)
    lines = partial(text.text_lines, path, encoding, options)
    if form == "ARFF":
        names, records = formats.read_arff(path, lines())
        return Table(str(path), names, records.__iter__, options, notes)

    separator = delimited.find_separator(path, lines, wanted)
    rows = partial(delimited.text_rows, path, lines, separator)
    sample = _sample(rows())
    if not sample:
        raise UsageError(f"{path} is empty. Give a table with some rows.")
    # Beside commas, a cell more than the header has is likelier a stray separator.
    if separator in " \t" or not wanted:
        _align_names(sample)
    header = find_header(sample, wanted, options, path)
    # Rows may end in a separator that the header lacks, but a stray one would shift the cells.
    widest = max((filled_width(cells) for _, cells in header.below), default=0)
    least = min(widest, len(header.names)) if header.is_numbered else filled_width(header.names)
    lengths = {len(header.names), least, max(least, usual(len(c) for _, c in header.below))}
    form = f"{encoding.upper()} text separated by {delimited.SEPARATORS[separator]}"
    table = _table(path, form, rows, header, lengths, options)
    return replace(table, prefers_points=separator in ", ")


def open_like(path: Path, names: Collection[str], by_position: bool, options: FileOptions) -> Table:
    """More rows for a training file with these names. It needs a header if that file had one."""
    if by_position:
        return open_table(path, (), options)
    table = open_table(path, names, replace(options, header="true"))
    return replace(table, advice="Correct the name, or add a row of column names.")


def _sample(rows: Iterable[Row]) -> list[Row]:
    return list(islice((row for row in rows if filled_width(row[1])), SAMPLED_ROWS))


def _align_names(rows: list[Row]) -> None:
    """NumPy writes a hash before the names, and R none for its column of row names."""
    width = usual(filled_width(cells) for _, cells in rows[1:])
    for index, (_, cells) in enumerate(rows):
        firsts = [as_text(below[0]) for _, below in rows[index + 1 :]]
        if cells[0] == "#" and len(cells) == width + 1:
            del cells[0]
        elif 1 < filled_width(cells) == width - 1 and not any(map(readings, cells)):
            are_row_names = len(set(firsts)) == len(firsts) and "." not in "".join(firsts)
            cells[:0] = [""] * are_row_names
        if filled_width(cells) == width:
            return


def _open_sheet(path: Path, is_old: bool, wanted: Collection[str], options: FileOptions) -> Table:
    """The sheet that was asked for, else the only one with the wanted columns."""
    whole = workbook.old_sheets(path) if is_old else {}
    samples = {name: _sample(rows) for name, rows in whole.items() or workbook.sheets(path)}
    headers, ranks = {}, {}
    for name, sample in samples.items():
        if sample and key(name) == key(options.sheet or name):
            width = max(filled_width(cells) for _, cells in sample)
            even = [(number, (cells + [""] * width)[:width]) for number, cells in sample]
            headers[name] = find_header(even, wanted, options, path)
            found = set(map(key, wanted)).intersection(map(key, headers[name].names))
            ranks[name] = (len(found), width > 1)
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
    rows = whole[sheet].__iter__ if is_old else partial(workbook.sheet_rows, path, sheet)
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
    names = [tidy(cell) for cell in header.names[: filled_width(header.names)]]
    for number, cells in header.above:
        if 2 < filled_width(cells) == len(names) <= 2 * sum(map(bool, map(readings, cells))):
            raise UsageError(
                f"Row {number} of {path} holds values, above the column names in row "
                f"{header.number}. Move the names to the top, or remove the rows above them."
            )
    if header.is_numbered:
        top = f"with no header, from row {header.number}. Its columns are numbered from 1"
        advice = "It has no header, so give a column's number. If row {} holds names, add {}."
    else:
        top = f"with the column names in row {header.number}"
        advice = "Correct the name. If row {} holds values and not names, add {}."
    option = options.spelling.format("header", "true" if header.is_numbered else "false")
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
        is_numbered=header.is_numbered,
        advice=advice.format(header.number, option),
    )


def _body(
    all_rows: Rows, header: Header, lengths: set[int] | None, path: Path, notes: list[str]
) -> Iterator[Row]:
    """`lengths` are those that a row of text may have. A workbook's rows can have any."""
    names, start = header.names, header.number + (not header.is_numbered)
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
                "the table."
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
