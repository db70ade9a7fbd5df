"""A sound file is read, and any other ends in a message or in rows with the file's own values."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bdlrun.errors import UsageError
from tests.data.tables import HEADER, ROWS, as_csv, load, save, save_workbook, whole

repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=40)
CLEAN = [HEADER, *ROWS]
# Two rows to train on, and one to test on.
SMALLEST = [[1, 0.5], [2, 1.5], [4, 2.5]]
cells = st.one_of(
    st.text("0123456789.,-+ e%$()'\";\t\n", max_size=7),
    st.text(st.characters(exclude_categories=["Cs", "Cc", "Cn"]), max_size=5),
    st.floats(),
    st.integers(),
    st.sampled_from(["", "NA", "price", "Total", "٣", "²", "=1+1", "2024-01-01", "1e999"]),
)
edits = st.lists(st.tuples(st.integers(0, 24), st.integers(0, 5), cells), max_size=4)
splices = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 40), st.binary(max_size=6)), max_size=3
)
# Changes to the column `id`, but for its name and its last cell, where `Total` is refused.
unused_edits = st.lists(st.tuples(st.integers(1, 23), st.just(0), cells), min_size=1, max_size=4)
options = st.sampled_from(
    [
        {},
        {"target": "town"},
        {"categories": "area", "validation": 0.3},
        {"split": "gap", "gap_column": "rooms"},
        {"task": "regression", "decimal": "comma", "numbers": "rooms"},
    ]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.fixture(scope="module")
def clean_rows(folder):
    return whole(load(save(folder / "clean.csv", CLEAN)))


@pytest.fixture(scope="module")
def workbook(folder):
    return save_workbook(folder / "clean.xlsx", data=CLEAN).read_bytes()


def read(path, may_be_refused, **keys):
    """Returns the dataset, whose values must be finite, or None for a refusal that is allowed."""
    try:
        dataset = load(path, **keys)
    except UsageError:
        if may_be_refused:
            return None
        raise
    for split in (dataset.train, dataset.test):
        assert split.inputs.shape == (len(split.targets), len(dataset.feature_names))
        assert len(split) > 0
        assert np.isfinite(split.inputs).all()
        assert np.isfinite(split.targets).all()
    assert np.isfinite(dataset.preprocessor.scale_inputs(dataset.train.inputs)).all()
    return dataset


def check_edited_file(path, changes, keys):
    """Each row that was not edited is still there, with its own price."""
    dataset = read(path, may_be_refused=bool(changes) or "decimal" in keys, **keys)
    edited_rows = {row for row, _, _ in changes}
    if dataset is None or 0 in edited_rows or dataset.class_names:
        return
    splits = dataset.splits.values()
    prices = {row: y for s in splits for row, y in zip(s.places, s.targets, strict=True)}
    untouched = [row[-1] for number, row in enumerate(CLEAN) if number not in {0, *edited_rows}]
    assert [price for _, price in sorted(prices.items()) if price in untouched] == untouched


def edited(changes):
    rows = [list(row) for row in CLEAN]
    for row, column, cell in changes:
        rows[row][column] = cell
    return rows


def spliced(content, changes):
    for place, removed, inserted in changes:
        start = int(place * len(content))
        content = content[:start] + inserted + content[start + removed :]
    return content


@repeatable
@given(edits, st.sampled_from(",;\t"), options)
@example([], ";", {})
def test_any_cells_in_text(folder, changes, separator, keys):
    check_edited_file(save(folder / "t.csv", as_csv(edited(changes), separator)), changes, keys)


@settings(repeatable, max_examples=12)
@given(edits, options)
@example([], {})
def test_any_cells_in_a_workbook(folder, changes, keys):
    check_edited_file(save_workbook(folder / "t.xlsx", data=edited(changes)), changes, keys)


@settings(repeatable, max_examples=20)
@given(unused_edits, st.sampled_from(",;\t"))
def test_no_cell_of_an_ignored_column_changes_the_rows(folder, clean_rows, changes, separator):
    path = save(folder / "t.csv", as_csv(edited(changes), separator))
    assert whole(load(path, ignore="id", split="random")) == clean_rows


@repeatable
@given(st.lists(st.lists(cells, min_size=2, max_size=2), max_size=8), st.sampled_from(["x", "y"]))
@example(SMALLEST, "y")
def test_any_small_table(folder, rows, target):
    read(save(folder / "t.csv", [["x", "y"], *rows]), rows != SMALLEST, target=target)


@repeatable
@given(splices, st.sampled_from(["utf-8", "utf-16", "cp1252", "xlsx"]))
@example([], "utf-16")
@example([], "xlsx")
def test_damaged_files(folder, workbook, changes, form):
    content = workbook if form == "xlsx" else as_csv(CLEAN).encode(form)
    damaged = spliced(content, changes)
    read(save(folder / "damaged", damaged), may_be_refused=damaged != content)


@repeatable
@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=8, max_size=8),
    st.sampled_from([(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\u00a0")]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_numbers_come_back_from_any_locale(folder, thousandths, marks, separator, end, encoding):
    values = [count / 1000 for count in thousandths]
    spelt = (f"{value:,.3f}".translate({46: marks[0], 44: marks[1]}) for value in values)
    rows = [["x", "price"], *([text, f"{i}{marks[0]}5"] for i, text in enumerate(spelt))]
    path = save(folder / "t.csv", as_csv(rows, separator, end).encode(encoding))
    dataset = load(path, measured="all")
    for split in (dataset.train, dataset.test):
        assert split.inputs[:, 0].tolist() == [values[int(target)] for target in split.targets]
