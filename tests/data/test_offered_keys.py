"""The keys that a refusal offers lose nothing, and a row that is out of place is named."""

import shlex

import numpy as np
import pandas as pd
import pytest

from bdlrun.cli.composition import compose_config
from bdlrun.data import load_dataset
from bdlrun.data.new_rows import tables
from bdlrun.data.new_rows.batch import ReadOptions
from bdlrun.errors import UsageError
from tests.data.tables import as_csv, load, save, save_workbook, whole

RANDOM = np.random.default_rng(0)
NAMES = ["heat", "drought", "state", "y"]
FIRES = [
    [heat, drought, ("calm", "fire", "unknown")[row % 3], y]
    for row, (heat, drought, y) in enumerate(RANDOM.gamma(2, 5, (90, 3)).round(2).tolist())
]


def with_cells(column, cell, rows=(40,)):
    """Changes cells of FIRES. Its row 40 is row 42 of a file."""
    changed = [list(cells) for cells in FIRES]
    for row in rows:
        changed[row][NAMES.index(column)] = cell
    return [NAMES, *changed]


def refusal(path, **keys):
    """Returns the message, and the keys that it offers."""
    with pytest.raises(UsageError) as error:
        load(path, "y", **keys)
    return str(error.value), shlex.split(str(error.value).partition("likeliest choices, add:")[2])


def load_with(path, offered):
    keys = ["dataset=table", f"dataset.path={path}", "dataset.target=y", *offered]
    return load_dataset(compose_config(keys).dataset, path.parent)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return load(save(tmp_path_factory.mktemp("fires") / "t.csv", [NAMES, *FIRES]), "y").preprocessor


def readers(fitted):
    """Training, `score` and `predict`."""
    return (
        lambda path: load(path, "y"),
        lambda path: tables.labelled_rows(path, fitted, ReadOptions()),
        lambda path: list(tables.batches(path, fitted, ReadOptions())),
    )


@pytest.mark.parametrize("word", ["unknown", "see: notes"])
def test_a_word_is_missing_in_its_own_column_only(word, tmp_path):
    path = save(tmp_path / "t.csv", with_cells("drought", word))
    dataset = load_with(path, refusal(path)[1])
    assert dataset.feature_names == ("heat", "drought", "state=calm", "state=fire", "state=unknown")
    area = dataset.preprocessor.encoding.inputs[1]
    assert [FIRES[40][0], area.fill, 0, 1, 0, FIRES[40][3]] in whole(dataset)


def test_a_code_is_missing_wherever_it_is_far_but_stays_a_label(tmp_path):
    rows = with_cells("heat", -999, rows=(3, 4, 5))
    rows[9][1] = -999
    for row in rows[10:20]:
        row[2] = -999
    path = save(tmp_path / "t.csv", rows)
    dataset = load_with(path, refusal(path)[1])
    assert np.min(whole(dataset)) == 0
    assert "state=-999" in dataset.feature_names


def test_a_code_in_very_many_columns_is_offered_once(tmp_path):
    frame = pd.DataFrame(RANDOM.random((30, 41)).round(3)).add_prefix("g")
    frame.iloc[:2, 1:] = -999
    frame.rename(columns={"g0": "y"}).to_csv(tmp_path / "t.csv", index=False)
    assert refusal(tmp_path / "t.csv")[1] == ['dataset.missing=["-999"]']


@pytest.mark.parametrize(("classes", "rare"), [(2, 99), (5, 99), (25, "other")])
def test_no_key_drops_what_may_be_a_class(classes, rare, tmp_path):
    rows = [[*cells[:3], i % classes if i % 9 else rare] for i, cells in enumerate(FIRES)]
    message, offered = refusal(save(tmp_path / "t.csv", [NAMES, *rows]))
    assert str(rare) in message
    assert not offered


def test_a_word_among_the_targets_of_a_regression_is_offered_as_missing(tmp_path):
    path = save(tmp_path / "t.csv", with_cells("y", "unknown"))
    dataset = load_with(path, refusal(path)[1])
    assert (len(whole(dataset)), dataset.feature_names[-1]) == (89, "state=unknown")


@pytest.mark.parametrize("cell", ["<0.01", "≤ 0,5", ">LOQ", "100+", "BDL", "below limit"])
@pytest.mark.parametrize("count", [2, 60])
def test_no_key_erases_a_value_beyond_a_limit(cell, count, fitted, tmp_path):
    path = save(tmp_path / "t.csv", with_cells("heat", cell, range(count)))
    for read in readers(fitted):
        with pytest.raises(UsageError, match=r"in row 2.*beyond.* limit") as error:
            read(path)
        assert "likeliest" not in str(error.value)
        assert "dataset.missing" not in str(error.value)


def test_a_decimal_mark_is_offered_only_for_the_column_that_leaves_it_open(tmp_path):
    rows = [[f"{i + 1},250", f"{i},5", i / 4] for i in range(30)]
    path = save(tmp_path / "t.csv", as_csv([["open", "comma", "y"], *rows], ";"))
    dataset = load_with(path, refusal(path)[1])
    assert whole(dataset) == [[i + 1.25, i + 0.5, i / 4] for i in range(30)]


@pytest.mark.parametrize("names", [NAMES, ["\ufeffHEAT", *NAMES[1:]], NAMES[::-1]])
def test_a_repeated_header_is_named(names, fitted, tmp_path):
    rows = [NAMES, *FIRES[:40], names, *FIRES[40:]]
    for path in (save(tmp_path / "t.csv", rows), save_workbook(tmp_path / "t.xlsx", data=rows)):
        for read in readers(fitted):
            with pytest.raises(UsageError, match=r"^Row 42 .* repeats the column names"):
                read(path)


def test_labels_may_be_the_names_of_columns(tmp_path):
    rows = [[("a", "b")[i % 5 == 0] if i < 20 else "none", i, i % 7, i / 4] for i in range(60)]
    assert len(whole(load(save(tmp_path / "t.csv", [["best", "a", "b", "y"], *rows]), "y"))) == 60


@pytest.mark.parametrize("row", [["14.6 9", "fire", 3.5, ""], [14, "fire", "", ""]])
def test_a_shifted_row_is_named(row, fitted, tmp_path):
    path = save(tmp_path / "t.csv", [NAMES, *FIRES[:40], row, *FIRES[40:]])
    for read in readers(fitted):
        with pytest.raises(UsageError, match=r"^Row 42 .* shifted: its 'fire' .* 'state'"):
            read(path)


def test_a_label_pushed_past_a_workbooks_last_column_is_named(tmp_path):
    rows = [[heat, y, state] for heat, _, state, y in FIRES]
    rows[5].append("checked")
    path = save_workbook(tmp_path / "t.xlsx", data=[["heat", "y", "state"], *rows])
    assert len(whole(load(path, "y"))) == 90
    rows[40] = [14, 6, 3.5, "fire"]
    with pytest.raises(UsageError, match=r"^Row 42 .* shifted"):
        load(save_workbook(path, data=[["heat", "y", "state"], *rows]), "y")


def test_a_word_that_a_neighbour_also_has_is_no_shift(tmp_path):
    rows = with_cells("drought", "unknown", rows=range(4))
    rows[1][2] = ""
    assert refusal(save(tmp_path / "t.csv", rows))[1] == ['dataset.missing=["drought:unknown"]']


@pytest.mark.parametrize("cell", ["about 12", "12kg"])
def test_no_key_erases_a_number_that_is_written_badly(cell, tmp_path):
    message, offered = refusal(save(tmp_path / "t.csv", with_cells("heat", cell)))
    assert f"'{cell}' in row 42" in message
    assert not offered
