"""Compressed tables and the files of other programs give what the plain CSV gives."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlwt
from pyarrow import feather, parquet

from bdlrun.data import reading
from bdlrun.data.own.table import formats
from bdlrun.data.own.table.formats import FileOptions
from bdlrun.data.own.table.table import open_table
from bdlrun.errors import UsageError
from tests.data.tables import HEADER, ROWS, as_csv, load, save, save_workbook, whole

FIXTURES = Path(__file__).parents[1] / "fixtures"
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


def feathered(frame):
    frame.to_feather(content := io.BytesIO())
    return content.getvalue()


def as_json(**options):
    return FRAME.to_json(date_format="iso", **options)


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
    "Feather": lambda: feathered(FRAME),
    "Feather with an index": lambda: feathered(FRAME.set_index("area")),
    "JSON": lambda: as_json(orient="records", indent=2).encode("utf-8-sig"),
    "JSON lines": lambda: as_json(orient="records", lines=True, force_ascii=False),
    "JSON in UTF-16": lambda: as_json(orient="records").encode("utf-16"),
    "JSON with a schema": lambda: as_json(orient="table", index=False),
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

    zeros = pd.DataFrame(np.zeros((10_000, 2)), columns=["a", "b"])
    for content, size in [
        (gzip.compress(CSV * 50), 50 * len(CSV)),
        (zipped(CSV), len(CSV)),
        (tarred(CSV), len(CSV)),
        (zeros.to_parquet(), 160_000),
    ]:
        assert formats.is_larger_than(save(tmp_path / "t", content), size - 1)
        assert not formats.is_larger_than(tmp_path / "t", size)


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


LONG_IDS = [2**60, 2**60 + 1, None]


@pytest.mark.parametrize("form", ["Parquet", "Feather", "JSON"])
def test_long_identifiers_keep_their_digits_beside_a_null(form, tmp_path):
    table, path = pa.table({"customer": LONG_IDS}), tmp_path / "t"
    if form == "JSON":
        path.write_text(json.dumps(table.to_pylist()))
    else:
        (parquet.write_table if form == "Parquet" else feather.write_feather)(table, path)
    assert cells(path)[1] == [[str(2**60)], [str(2**60 + 1)], [""]]


@pytest.mark.parametrize("rows_without_end", [1, 20])
def test_sparks_timestamps_do_not_wrap_around(rows_without_end, tmp_path):
    def saved(moments):
        table = pa.table({"until": pa.array(moments, pa.timestamp("us")), "y": FRAME.price})
        parquet.write_table(table, tmp_path / "t", use_deprecated_int96_timestamps=True)
        return tmp_path / "t"

    moments = [datetime(1500, 3, 1, 12), *FRAME.sold[1:]]
    assert cells(saved(moments))[1][0][0] == "1500-03-01 12:00:00"
    moments[:rows_without_end] = [datetime(9999, 12, 31)] * rows_without_end
    with pytest.raises(UsageError, match=r'missing=\["until:9999-12-31 00:00:00"\]'):
        load(saved(moments), "y")
    dataset = load(saved(moments), "y", missing="until:9999-12-31 00:00:00")
    assert max(row[0] for row in whole(dataset)) == 20_081  # 24 December 2024


def test_statas_values_may_share_a_label(tmp_path):
    frame = pd.DataFrame({"answer": [1, 8, 9, 5, np.nan], "count": [1, 8, 9, 5, 2]})
    labels = {"answer": {1: "yes", 8: "no answer", 9: "no answer"}}
    found = cells(save(tmp_path / "t", stata(frame, value_labels=labels)))[1]
    assert found == [["yes", 1], ["no answer", 8], ["no answer", 9], [5, 5], ["", 2]]


@pytest.mark.parametrize("name", ["visits.sas7bdat.gz", "visits.xpt.gz"])
def test_sas(name):
    """A zero and blank text in the last rows are hard for pandas."""
    names, found = cells(FIXTURES / name)
    assert names == ["dose", "town"]
    assert found == [[0, "Zürich"], [-2.5, "Llanfairpwllgwyn"], ["", "Bern"], [7, ""], [0.1, ""]]


def test_sas_files_that_pandas_would_misread_are_refused(tmp_path):
    content = gzip.decompress((FIXTURES / "visits.sas7bdat.gz").read_bytes())
    with pytest.raises(UsageError, match=r"column names.*PROC EXPORT"):
        cells(save(tmp_path / "t", content.replace(b"town", b"dose")))
    content = gzip.decompress((FIXTURES / "visits.xpt.gz").read_bytes())
    with pytest.raises(UsageError, match="not one table"):
        cells(save(tmp_path / "t", content + content[240:]))


def test_json_has_nested_fields_and_may_omit_some(tmp_path):
    records = [{"y": 1, "home": {"zip": "007"}, "ok": True}, {"ok": False, "y": 0.1 + 0.2}]
    found = cells(save(tmp_path / "t", json.dumps(records)))
    assert found == (["y", "ok", "home.zip"], [[1, "True", "007"], [0.1 + 0.2, "False", ""]])
    assert cells(save(tmp_path / "t", json.dumps(records[0])))[1] == [[1, "True", "007"]]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "values"])
def test_other_json_is_refused_as_json(orient, tmp_path):
    with pytest.raises(UsageError, match=r"JSON is read as.*orient='records'"):
        load(save(tmp_path / "t", FRAME.to_json(orient=orient, date_format="iso")))


@pytest.mark.parametrize("name", ["rownames", "Row.names"])
@pytest.mark.parametrize("form", ["{}", "{}.1", "19{:02}-01-01"])
def test_rs_row_names_are_no_input_unless_the_user_says_so(name, form, tmp_path):
    rows = [[form.format(3 * i + 1), i % 7, i / 4] for i in range(30)]
    path = save(tmp_path / "t", [[name, "a", "y"], *rows])
    assert load(path, "y").feature_names == ("a",)
    assert load(path, "y", numbers=name).feature_names == (name, "a")


def test_rows_are_joined_rightly_from_pieces(tmp_path):
    """The table has more cells than are held as Python objects at a time."""
    values = np.arange(600_000).reshape(-1, 200)
    path = save(tmp_path / "t", [[f"g{i}" for i in range(200)], *values.tolist()])
    block = next(open_table(path, ["g0"], FileOptions()).blocks(len(values)))
    np.testing.assert_array_equal(block.to_numpy(int), values)
    assert block.index.tolist() == list(range(2, 3002))
