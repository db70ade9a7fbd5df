"""Files as people save them are read like the clean one, or refused with the place and cause."""

import csv
import zipfile

import numpy as np
import pytest

from bdlrun.data.own.table import checks
from bdlrun.data.own.table.numbers import readings
from bdlrun.errors import UsageError
from tests.data.tables import HEADER, ROWS, as_csv, changed, load, save, save_workbook, with_cell

CLEAN = [HEADER, *ROWS]
GERMAN = str.maketrans(",.", ".,")
NUMBERS = (2, 3, 5)
LAYOUTS = {
    "title": [["Price"], ["Exported", "today"], [], *CLEAN],
    "blank rows": [*CLEAN[:5], [], [""] * 6, *CLEAN[5:], [], [""] * 6],
    "blank columns": [["", *row[:3], "", *row[3:], ""] for row in CLEAN],
    "row numbers": [[i - 1 if i else "", *row] for i, row in enumerate(CLEAN)],
    "names": [[f" {name.upper()} " for name in HEADER], *ROWS],
    "label case": with_cell(3, "town", "  BERN "),
    "label spaces": with_cell(4, "town", "New\u00a0 York"),
    "label with a full stop": with_cell(3, "town", "Bern."),
    "full-width letters": with_cell(3, "town", "\uff22\uff45\uff52\uff4e"),
    "decomposed accent": with_cell(2, "town", "Zu\u0308rich"),
    "thousands commas": changed(lambda number: f"{number:,}", *NUMBERS),
    "thousands points": changed(lambda number: f"{number:,}".translate(GERMAN), *NUMBERS),
    "thousands spaces": changed(lambda number: f"{number:,}".replace(",", "\u202f"), *NUMBERS),
    "currency": changed(lambda number: f"${number:,.2f}", 5),
    "unit": changed(lambda number: f"{number} m²", 2),
    "minus sign": changed(lambda number: str(number).replace("-", "\u2212"), 3),
    "exponents": changed(lambda number: f"{number:.9E}", *NUMBERS),
    "day first": changed(lambda date: f"{date:%d.%m.%Y}", 1),
    "month name": changed(lambda date: f"{date:%d %b %Y}", 1),
    "numeric id": changed(lambda name: 100 + int(name[1:]), 0),
    **{f"missing {text}": with_cell(5, "area", text) for text in ("NA", "#N/A", "?", "-", "None")},
}
TEXTS = {
    "semicolons": as_csv(CLEAN, ";"),
    "decimal commas": as_csv(changed(lambda n: str(n).replace(".", ","), *NUMBERS), ";"),
    "tabs": as_csv(CLEAN, "\t"),
    "sep line": "sep=;\n" + as_csv(CLEAN, ";"),
    "quoted": as_csv(CLEAN, quoting=csv.QUOTE_ALL),
    "spaced": as_csv(CLEAN).replace(",", ", "),
    "crlf": as_csv(CLEAN, end="\r\n"),
    "cr": as_csv(CLEAN, end="\r"),
    "rows end in a separator": as_csv([HEADER]) + as_csv(ROWS, end=",\n"),
    **{
        name: as_csv(CLEAN).encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load(save(tmp_path_factory.mktemp("clean") / "houses.csv", CLEAN))


def assert_alike(dataset, clean):
    assert [n.lower() for n in dataset.feature_names] == [n.lower() for n in clean.feature_names]
    for ours, theirs in ((dataset.train, clean.train), (dataset.test, clean.test)):
        np.testing.assert_array_equal(ours.inputs, theirs.inputs)
        np.testing.assert_array_equal(ours.targets, theirs.targets)


def test_the_clean_file_has_its_values(clean):
    towns = ("town=Bern", "town=New York", "town=Zürich")
    assert clean.feature_names == ("sold", "area", "rooms", *towns)
    inputs = np.vstack([clean.train.inputs, clean.test.inputs])
    by_price = dict(zip([*clean.train.targets, *clean.test.targets], inputs.tolist(), strict=True))
    assert sorted(by_price) == sorted(row[5] for row in ROWS)
    assert by_price[1000.5] == [19723, 900.25, -1, 0, 0, 1]
    assert by_price[8777.5] == [19755, 937.25, 0, 1, 0, 0]


@pytest.mark.parametrize("name", [*LAYOUTS, *TEXTS])
def test_text_variants_are_read_alike(name, clean, tmp_path):
    assert_alike(load(save(tmp_path / "t.csv", (LAYOUTS | TEXTS)[name])), clean)


@pytest.mark.parametrize("name", LAYOUTS)
def test_workbook_variants_are_read_alike(name, clean, tmp_path):
    path = save_workbook(tmp_path / "t.xlsx", notes=[["Read me"]], data=LAYOUTS[name], spare=[])
    assert_alike(load(path), clean)


def test_a_workbook_that_understates_its_size_is_read_whole(clean, tmp_path):
    whole, path = save_workbook(tmp_path / "whole.xlsx", data=CLEAN), tmp_path / "t.xlsx"
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as copy:
        assert b"A1:F25" in source.read("xl/worksheets/sheet1.xml")
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"A1:F25", b"A1:F9"))
    assert_alike(load(path), clean)


@pytest.mark.parametrize(
    ("text", "point", "comma"),
    [
        ("1,234", 1234, 1.234),
        ("1.234", 1.234, 1234),
        ("0.125", 0.125, None),
        ("1234,567", None, 1234.567),
        ("1'234.5", 1234.5, None),
        ("12,34,567", 1234567, None),
        ("(12)", -12, -12),
        ("-€1.234,50", None, -1234.5),
        ("12.5%", 0.125, None),
    ],
)
def test_a_number_under_each_decimal_mark(text, point, comma):
    assert readings(text)[:2] == (point, comma)


@pytest.mark.parametrize("text", ["10²", "1_000", "1,2,3", "1 2", "--1", "(-1)", "5k", "1-2", "½"])
def test_what_is_not_a_number(text):
    assert readings(text) is None


def test_an_unclear_mark_is_settled_by_other_columns_or_the_user(tmp_path):
    rows = [["x", "price"], *([f"{i + 1}.250", 10 * i] for i in range(30))]
    path = save(tmp_path / "t.csv", as_csv(rows, ";"))
    with pytest.raises(UsageError, match=r"'x'.*'1.250' in row 2.*dataset.decimal=point"):
        load(path)
    for mark, lowest in (("point", 1.25), ("comma", 1250)):
        dataset = load(path, decimal=mark)
        assert min(dataset.train.inputs.min(), dataset.test.inputs.min()) == lowest
    rows[9][1] = "80,5"
    assert load(save(path, as_csv(rows, ";"))).train.inputs.min() >= 1250
    with pytest.raises(UsageError, match="decimals or thousands"):
        load(save(path, [["x", "price"], *([f"{i + 1},250", 10 * i] for i in range(30))]))


SUMS = ["", "", *(sum(row[i] or 0 for row in ROWS) for i in (2, 3)), "", sum(r[5] for r in ROWS)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_cell(7, "area", "big"), "'area'.*'big' in row 7"),
        (with_cell(7, "area", "#DIV/0!"), "'area'.*'#DIV/0!' in row 7"),
        (with_cell(7, "price", "ask"), "'price'.*'ask' in row 7"),
        (with_cell(7, "area", "inf"), "'area'.*'inf' in row 7.*finite"),
        (with_cell(7, "area", "12,5"), "'area'.*mixes decimal marks.*'12,5' in row 7"),
        (with_cell(7, "area", "45%"), "'area'.*in row 2, where a number in '%'"),
        (with_cell(7, "rooms", "007"), "'rooms'.*'007' in row 7.*dataset.categories"),
        (changed(lambda area: f"{area}sqm", 2), "'area'.*'900.25sqm' in row 2"),
        ([HEADER, ["", "", "m²", "", "", ""], *ROWS], "'area'.*'m²' in row 2"),
        ([*CLEAN, ["Total", *SUMS[1:]]], "Row 26.*totals"),
        ([*CLEAN, SUMS], "Row 26.*sums"),
        ([*CLEAN, ROWS[0][:4]], "Row 26.*4 cells"),
        (
            as_csv(with_cell(5, "price", "")).replace("2024-04-04", "April 4, 2024"),
            "Row 5.*7 cells",
        ),
        (as_csv(CLEAN).replace("H7", '"H7'), "Row 9.*quotation mark"),
        ([*ROWS[:2], *CLEAN], "Row 1.*above the column names"),
        (with_cell(1, "rooms", "area"), "Columns 3 and 4.*both named 'area'"),
        (with_cell(1, "price", "prize"), "no column 'price'.*Did you mean 'prize'"),
        ([HEADER], "no rows below"),
        ("", "is empty"),
        (b"\xd0\xcf\x11\xe0 old", "damaged.*password"),
        (b"PK\x03\x04 cut short", "damaged"),
        (b"\x1f\x8b\x08\x00", "damaged"),
        (bytes(range(256)) * 4, "not text, nor in another format"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_faults_are_named(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        load(save(tmp_path / "t.csv", content))


def test_an_uncalculated_formula_is_not_taken_for_a_missing_value(tmp_path):
    with pytest.raises(UsageError, match=r"Cell C7.*never calculated"):
        load(save_workbook(tmp_path / "t.xlsx", data=with_cell(7, "area", "=C6+37")))


def test_the_user_chooses_between_sheets(tmp_path):
    path = save_workbook(tmp_path / "t.xlsx", old=CLEAN[:17], new=[HEADER, *ROWS[16:]])
    with pytest.raises(UsageError, match=r"'old', 'new'.*dataset.sheet="):
        load(path)
    with pytest.raises(UsageError, match="no sheet 'mine'"):
        load(path, sheet="mine")
    dataset = load(path, sheet="Old", test_path=str(path), test_sheet="new")
    assert dataset.test.targets.tolist() == [row[5] for row in ROWS[16:]]


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MOST_BYTES", 500, "the limit for a table"),
        ("MOST_CELLS", 143, "more than 143 cells"),
        ("MOST_COLUMNS", 5, "6 columns"),
    ],
)
def test_limits(limit, value, message, monkeypatch, tmp_path):
    monkeypatch.setattr(checks, limit, value)
    for path in (save(tmp_path / "t.csv", CLEAN), save_workbook(tmp_path / "t.xlsx", data=CLEAN)):
        with pytest.raises(UsageError, match=message):
            load(path)


def test_too_many_cells_are_refused_before_the_rows_are_read(tmp_path):
    """Reading would stop at row 2, which is too short."""
    header = ",".join(["price", *(f"g{index}" for index in range(9_999))])
    path = save(tmp_path / "t.csv", f"{header}\n1,2\n" + "\n" * 60_000)
    with pytest.raises(UsageError, match="more than 600,000,000 cells"):
        load(path, header=True)


def test_too_many_labels_are_refused_before_they_are_encoded(tmp_path):
    path = save(tmp_path / "t.csv", [["x", "price"], *([f"a{i}", i / 4] for i in range(25_000))])
    with pytest.raises(UsageError, match=r"Encoded.* more than 600,000,000 cells"):
        load(path, categories="x", max_categories=25_000, split="random")
