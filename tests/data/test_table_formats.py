"""Compressed tables, Parquet, Stata and R's files give what the plain CSV gives."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import xlwt

from bdlrun.data import reading
from bdlrun.data.own.table import formats
from bdlrun.data.own.table.formats import FileOptions
from bdlrun.data.own.table.table import open_table
from bdlrun.errors import UsageError
from tests.data.tables import HEADER, ROWS, as_csv, load, save, save_workbook, whole

CSV = as_csv([HEADER, *ROWS]).encode()
FRAME = pd.read_csv(io.BytesIO(CSV), parse_dates=["sold"])


def zipped(content, *others):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("data/", "__MACOSX/data/._t", *others):
            archive.writestr(name, "")
        archive.writestr("data/t", content)
    return packed.getvalue()


def tarred(content):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("t")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def stata(frame, **options):
    frame.to_stata(content := io.BytesIO(), write_index=False, **options)
    return content.getvalue()


def cells(path, *wanted):
    table = open_table(path, wanted, FileOptions())
    return table.names, next(table.blocks(100)).to_numpy(object, na_value="").tolist()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load(save(tmp_path_factory.mktemp("clean") / "t.csv", CSV))


FORMS = {
    "gzip": lambda: gzip.compress(CSV),
    "bzip2": lambda: bz2.compress(CSV),
    "xz in UTF-16": lambda: lzma.compress(CSV.decode().encode("utf-16")),
    "zip": lambda: zipped(CSV),
    "tar": lambda: tarred(CSV),
    "Parquet": FRAME.to_parquet,
    "Parquet with an index": lambda: FRAME.set_index("area").to_parquet(),
    "Parquet with row numbers": lambda: FRAME.set_axis(FRAME.index**2).to_parquet(),
    "Parquet with types": lambda: FRAME.convert_dtypes().astype({"town": "category"}).to_parquet(),
    "zipped Parquet": lambda: zipped(FRAME.to_parquet()),
    "Stata 114": lambda: stata(FRAME),
    "Stata with labels": lambda: stata(FRAME.astype({"town": "category"}), version=118),
    "gzipped Stata": lambda: gzip.compress(stata(FRAME, version=118)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_rows_of_the_csv(form, clean, tmp_path):
    dataset = load(save(tmp_path / "t", FORMS[form]()))
    assert sorted(dataset.feature_names) == sorted(clean.feature_names)
    order = [*map(dataset.feature_names.index, clean.feature_names), -1]
    assert sorted(np.array(whole(dataset))[:, order].tolist()) == whole(clean)


def test_a_workbook_or_libsvm_may_be_packed_too(clean, tmp_path):
    book = save_workbook(tmp_path / "t.xlsx", data=[HEADER, *ROWS]).read_bytes()
    assert load(save(tmp_path / "t.zip", zipped(book))).fingerprint == clean.fingerprint
    path = save(tmp_path / "t", bz2.compress(b"1 1:0.5 3:2\n-1 3:4\n"))
    assert cells(path) == (["label", "x1", "x3"], [[1, 0.5, 2], [-1, 0, 4]])


def test_a_merged_cell_gives_its_value_to_each_of_its_rows(tmp_path):
    frame = pd.DataFrame({"site": [*"aabbb"], "day": [1, 2, 1, 2, 3], "y": [0.5, None, 2, 3, 4]})
    frame.set_index(["site", "day"]).to_excel(tmp_path / "t.xlsx")
    sheet = (book := xlwt.Workbook()).add_sheet("data")
    for row, values in enumerate([frame.columns, *frame.to_numpy()]):
        for column, value in enumerate(values):
            if (column or not row) and not pd.isna(value):
                sheet.write(row, column, value)
    sheet.write_merge(1, 2, 0, 0, "a"), sheet.write_merge(3, 5, 0, 0, "b")
    book.save(tmp_path / "t.xls")
    expected = [["a", 1, 0.5], ["a", 2, ""], ["b", 1, 2], ["b", 2, 3], ["b", 3, 4]]
    for path in tmp_path.iterdir():
        assert cells(path, "y")[1] == expected


def test_typed_numbers_are_those_that_were_written(tmp_path):
    frame = pd.DataFrame({"single": np.float32([-99.9, np.nan]), "exact": [Decimal("1.250"), None]})
    assert cells(save(tmp_path / "t", frame.to_parquet()))[1] == [[-99.9, 1.25], ["", ""]]
    assert cells(save(tmp_path / "t", stata(frame[["single"]])))[1] == [[-99.9], [""]]


def test_the_size_of_a_packed_table_is_that_of_its_content(tmp_path):
    assert formats.unpacked_bytes(save(tmp_path / "t", gzip.compress(CSV * 50))) == 50 * len(CSV)
    zeros = pd.DataFrame(np.zeros((10_000, 2)), columns=["a", "b"])
    assert formats.unpacked_bytes(save(tmp_path / "t", zeros.to_parquet())) == 160_000


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_is_cut_short_is_called_damaged(form, tmp_path):
    content = FORMS[form]()
    with pytest.raises(UsageError, match="damaged"):
        load(save(tmp_path / "t", content[: len(content) * 3 // 4]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: zipped(CSV, "README"), "several files: README, data/t"),
        (lambda: FRAME[:0].to_parquet(), "no rows"),
    ],
)
def test_what_holds_no_single_table(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        load(save(tmp_path / "t", content()))


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("name", ['"{}"', "{}", '"{}.1"', "St.Gallen{}"])
def test_rs_row_names_have_no_column_name(separator, name, tmp_path):
    values = [[f"{i / 4 - 3}", f"{i % 3 + 0.5}"] for i in range(1, 30)]
    rows = [['"a"', '"y"'], *([name.format(i), *own] for i, own in enumerate(values, 1))]
    path = save(tmp_path / "t", "".join(separator.join(row) + "\n" for row in rows))
    names, found = cells(path, "y")
    assert (names, [row[1:] for row in found]) == (["", "a", "y"], values)


@pytest.mark.parametrize("cell", ["{},5", "$1,{:03}.50", "Smith{}, Jo"])
def test_a_comma_in_each_rows_cell_is_not_taken_for_row_names(cell, tmp_path):
    rows = "".join(f"{i},{cell.format(i)},{i / 4}\n" for i in range(1, 30))
    with pytest.raises(UsageError, match=r"Row 2 .* 4 cells.*row names"):
        load(save(tmp_path / "t", "id,a,y\n" + rows), "y")


def test_a_bug_of_ours_is_not_blamed_on_the_file(tmp_path):
    for images, error in [(None, AttributeError), (np.ones(3), ValueError)]:
        with pytest.raises(error), reading.decoding(tmp_path):
            reading.channels_first(images)
    with pytest.raises(UsageError, match="damaged"), reading.decoding(tmp_path):
        gzip.decompress(gzip.compress(CSV)[:10] + bytes(range(7, 99)))


@pytest.mark.parametrize("is_above", [True, False])
def test_subtotals_are_noticed_by_their_label_and_their_sum(is_above, tmp_path):
    def with_totals(error):
        rows = [["region", "sales"]]
        for name, sales in (("North", [3.5, 4, 8]), ("South", [1, 9.25]), ("West", [2, 2, 5])):
            shops, total = [[name, sale] for sale in sales], [f"{name} Total", sum(sales) + error]
            rows += [total, *shops] if is_above else [*shops, total]
        return load(save(tmp_path / "t", rows), "sales")

    with pytest.raises(UsageError, match="2, 6, 9" if is_above else "5, 8, 12"):
        with_totals(0)
    assert len(whole(with_totals(1))) == 11
