"""`predict` reads a table in every form that training does."""

import json
from dataclasses import asdict

import pandas as pd
import pytest
import xlwt

from bdlrun.cli.main import main
from bdlrun.data.new_rows.batch import ReadOptions
from bdlrun.data.new_rows.sources import value_batches
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import NumberInput, TableEncoding
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.settings import TableSettings
from tests.data.tables import load, save
from tests.prediction.runs import fit

ROWS = [[i + 0.5, 9 * i % 31, ("AA", "Aa", "aa")[i % 3], "1. North", i / 4] for i in range(30)]


def expecting(encoding):
    stored = TableEncoding.from_dict(json.loads(json.dumps(asdict(encoding))))
    return Preprocessor(input_shape=(len(stored.feature_names),), encoding=stored)


def read(source, expected, **options):
    batches = value_batches(source, expected, ReadOptions(**options))
    return [row for batch in batches for row in batch.inputs.tolist()]


@pytest.fixture
def numbered(tmp_path):
    """The target is first, so that a file without it has every input one place further left."""
    return expecting(load(save(tmp_path / "train.csv", ROWS), "1").preprocessor.encoding)


@pytest.mark.parametrize(
    "content",
    [
        "9.5,7,Aa,1. North,2\n",
        ",7,Aa,2. South,2\n",
        "7,Aa,2. South,2\n",
        "7 Aa 2\n",
        '  7 Aa  "2. South" 2',
        "0,1,2,3,4\n9.5,7,Aa,1. North,2\n",
        "age,gene,size\n7,Aa,2\n",
    ],
)
def test_columns_count_by_position_with_or_without_the_target(content, numbered, tmp_path):
    assert read(save(tmp_path / "new", content), numbered) == [[7, 0, 1, 0, 2]]


def test_pandas_numbering_shifts_no_column(numbered):
    frame = pd.DataFrame([[9.5, 7, "aa", "1. North", 2]])
    assert read(frame, numbered) == [[7, 0, 0, 1, 2]]
    with pytest.raises(UsageError, match=r"2 columns.*1, 2, 3, 4, 5; or 2, 3, 4, 5; or 2, 3, 5"):
        read(frame[[1, 2]], numbered)


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]", "category", object])
def test_a_frames_long_identifiers_are_kept_exactly_beside_a_missing_one(dtype):
    identifiers = pd.Series([2**60 + 1, None], dtype=object).astype(dtype)
    frame = pd.DataFrame({"x": [1.5, 2], "id": identifiers})
    named = expecting(TableEncoding((NumberInput("x"),)))
    (batch,) = value_batches(frame, named, ReadOptions(keep=["id"]))
    assert (batch.labels["id"], batch.labels["row"]) == ([str(2**60 + 1), ""], [0, 1])


def test_a_run_with_names_takes_no_row_of_values_for_them(tmp_path):
    named = expecting(TableEncoding((NumberInput("2"), NumberInput("1"))))
    assert read(save(tmp_path / "new", "2,1\n5,6\n"), named) == [[5, 6]]
    with pytest.raises(UsageError, match="no column '2'"):
        read(save(tmp_path / "new", "5,6\n2,1\n7,8\n"), named)


@pytest.mark.parametrize(
    "content",
    [
        "x2   x1\n 0  1.5\n",
        "@relation r\n@attribute x2 real\n@attribute x1 real\n@data\n0,1.5\n",
        "+1 1:1.5\n",
        None,
    ],
)
def test_spaces_arff_libsvm_and_xls(content, tmp_path):
    path = save(tmp_path / "new", content or "")
    if content is None:
        book = xlwt.Workbook()
        sheet = book.add_sheet("new")
        for place, cell in enumerate(["x2", "x1", 0, 1.5]):
            sheet.write(*divmod(place, 2), cell)
        book.save(path)
    named = expecting(TableEncoding((NumberInput("x1"), NumberInput("x2"))))
    assert read(path, named) == [[1.5, 0]]


def test_a_lone_column_has_decimal_points_unless_it_shows_commas(tmp_path):
    named = expecting(TableEncoding((NumberInput("x"),)))
    assert read(save(tmp_path / "new", "x\n1.250\n2.125\n"), named) == [[1.25], [2.125]]
    assert read(save(tmp_path / "new", "x\n1,25\n2,5\n"), named) == [[1.25], [2.5]]


def test_a_run_that_took_a_numbered_label_for_a_number_predicts_as_it_did(tmp_path):
    stored = {"inputs": [{"name": "site", "unit": "North", "fill": 1.0}], "missing": []}
    expected = expecting(TableEncoding.from_dict(stored))
    assert read(save(tmp_path / "new", "site\n1. North\n"), expected) == [[1]]


def test_one_refusal_names_every_faulty_column(numbered, tmp_path):
    with pytest.raises(UsageError, match=r"(?s)'2'.*'old' in row 2.*'5'.*'big' in row 2"):
        read(save(tmp_path / "new", "1,AA,2\nold,AA,big\n"), numbered)


def test_the_flags_settle_the_header_and_the_encoding(tmp_path, capsys):
    rows = [[i % 4, i % 5, i % 7, ("Москва", "Казань")[i % 2]] for i in range(1, 31)]
    train = save(tmp_path / "train.csv", rows)
    run = str(fit(tmp_path / "run", TableSettings(path=str(train), target="4")))
    new = str(save(tmp_path / "new.csv", ("0,1,2,Москва\n" * 3).encode("cp1251")))
    assert main(["predict", run, new, "--encoding", "utf-8"]) == 2
    assert "--encoding NAME" in capsys.readouterr().err
    for header, count in (("false", 3), ("true", 2)):
        flags = ["--encoding", "cp1251", "--header", header, "--keep", "4"]
        assert main(["predict", run, new, *flags]) == 0
        assert capsys.readouterr().out.count(",Москва,") == count
