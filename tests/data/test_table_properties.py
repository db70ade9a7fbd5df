"""Whatever a file holds, reading ends in finite rows or in a message."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bdlrun.errors import UsageError
from tests.data.tables import HEADER, ROWS, as_csv, load, save, save_workbook

repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=120)
CLEAN = [HEADER, *ROWS]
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


def check_outcome(path, **keys):
    with suppress(UsageError):
        dataset = load(path, **keys)
        for split in (dataset.train, dataset.test):
            assert split.inputs.shape == (len(split.targets), len(dataset.feature_names))
            assert len(split) > 0
            assert np.isfinite(split.inputs).all()
            assert np.isfinite(split.targets).all()
        assert np.isfinite(dataset.preprocessor.scale_inputs(dataset.train.inputs)).all()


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
def test_any_cells_in_text(folder, changes, separator, keys):
    check_outcome(save(folder / "t.csv", as_csv(edited(changes), separator)), **keys)


@settings(repeatable, max_examples=30)
@given(edits, options)
def test_any_cells_in_a_workbook(folder, changes, keys):
    check_outcome(save_workbook(folder / "t.xlsx", data=edited(changes)), **keys)


@repeatable
@given(st.lists(st.lists(cells, min_size=2, max_size=2), max_size=8), st.sampled_from(["x", "y"]))
def test_any_small_table(folder, rows, target):
    check_outcome(save(folder / "t.csv", [["x", "y"], *rows]), target=target)


@repeatable
@given(splices, st.sampled_from(["utf-8", "utf-16", "cp1252", "xlsx"]))
def test_damaged_files(folder, changes, form):
    if form == "xlsx":
        content = save_workbook(folder / "t.xlsx", data=CLEAN).read_bytes()
    else:
        content = as_csv(CLEAN).encode(form)
    check_outcome(save(folder / "damaged", spliced(content, changes)))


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
