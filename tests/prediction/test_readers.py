"""Each kind of input becomes the raw rows that training would have made of it."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from bdlrun.data.new_rows import batch
from bdlrun.data.new_rows.batch import ReadOptions
from bdlrun.data.new_rows.sources import value_batches
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import NumberInput, TableEncoding
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.runs.posterior import RunPosterior
from tests.data.tables import as_csv, save, save_workbook

COLOUR = Preprocessor(
    dataset_kind="cifar10", input_shape=(3, 4, 6), input_range=(0, 255), input_dtype="uint8"
)
GREY = replace(COLOUR, dataset_kind="mnist", input_shape=(1, 4, 6))
VECTORS = Preprocessor(dataset_kind="uci", input_shape=(3,), input_range=(-5, 5))
IMDB = Preprocessor(
    dataset_kind="imdb", input_shape=(100,), input_range=None, vocabulary_size=20_000
)
PIXELS = np.random.default_rng(0).integers(256, size=(5, 4, 6, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batch, "_MOST_ROWS_IN_A_BATCH", 2)


@pytest.fixture
def table(houses):
    return Preprocessor.from_dict(RunPosterior(houses[0]).description)


def read(source, expected, **options):
    batches = list(value_batches(source, expected, ReadOptions(**options)))
    labels = {name: [v for b in batches for v in b.labels[name]] for name in batches[0].labels}
    return np.concatenate([b.inputs for b in batches]), labels


@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_columns_are_matched_by_name_and_stand_ins_reported(form, table, tmp_path, messages):
    rows = [["TOWN", "ref", "rooms", "Area"], ["bern", "007", 1, 50], [], ["Oslo", "8", 2, "n/a"]]
    path = tmp_path / f"new.{form}"
    save(path, rows) if form == "csv" else save_workbook(path, new=rows)
    inputs, labels = read(path, table, keep=["ref"])
    area, _, town = table.encoding.inputs
    assert inputs.tolist() == [[50, 1, 1, 0, 0], [area.fill, 2, *town.shares]]
    notes = ["", "missing area; unseen town: Oslo"]
    assert labels == {"ref": ["007", "8"], "row": [2, 4], "note": notes}
    assert "'town' has categories unseen in training in 1 row, such as 'Oslo'" in messages.text
    assert "1 blank row" in messages.text


def test_a_label_that_pandas_reads_as_missing_is_named_as_the_cause(table, tmp_path, messages):
    *others, town = table.encoding.inputs
    town = replace(town, categories=["None", *town.categories[1:]])
    table = replace(table, encoding=replace(table.encoding, inputs=(*others, town)))
    path = save(tmp_path / "new.csv", [["town", "rooms", "area"], ["None", 1, 50]])
    for rows in (path, pd.read_csv(path, keep_default_na=False)):
        assert read(rows, table)[0].tolist() == [[50, 1, 1, 0, 0]]
    assert "unseen" not in messages.text
    read(pd.read_csv(path), table)
    assert "read them with keep_default_na=False" in messages.text


def test_a_later_batch_settles_the_decimal_mark(table, tmp_path):
    rows = [["town", "rooms", "area"], *(["Bern", 1, area] for area in ("1.200", 3, 4, "2,5"))]
    path = save(tmp_path / "new.csv", as_csv(rows, ";"))
    assert read(path, table)[0][:, 0].tolist() == [1200, 3, 4, 2.5]
    with pytest.raises(UsageError, match="--decimal point"):
        read(save(path, as_csv(rows[:2], ";")), table)
    assert read(path, table, decimal="point")[0][0, 0] == 1.2
    with pytest.raises(UsageError, match="no column 'area'"):
        read(save(path, [row[:2] for row in rows]), table)


def test_named_arrays_take_tables_but_no_missing_values(houses, tmp_path):
    about = RunPosterior(houses[0]).description
    named = Preprocessor.from_dict(
        about | {"table": None, "feature_names": ["a", "b"], "input_shape": [2]}
    )
    assert read(save(tmp_path / "t.csv", "b,a\n1,2\n"), named)[0].tolist() == [[2, 1]]
    with pytest.raises(UsageError, match=r"'a'.*no value in row 2"):
        read(save(tmp_path / "t.csv", "b,a\n1,\n"), named)


def test_unnamed_inputs_are_taken_in_order(tmp_path):
    assert read(save(tmp_path / "t.csv", "a;b;c\n1,5;2;3\n"), VECTORS)[0].tolist() == [[1.5, 2, 3]]
    with pytest.raises(UsageError, match="2 columns"):
        read(save(tmp_path / "t.csv", "1.5 2\n"), VECTORS)


@pytest.mark.parametrize("source", ["table", "npz"])
def test_memory_does_not_grow_with_the_input(source, table, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "_MOST_ROWS_IN_A_BATCH", 100)

    def peak(rows):
        path = tmp_path / f"big.{source}"
        if source == "npz":
            np.savez(path, x=np.ones((20 * rows, 5)))
        else:
            save(path, "area,rooms,town,remark\n" + f"1,2,Bern,{'x' * 2200}\n" * rows)
        tracemalloc.start()
        for _ in value_batches(path, table, ReadOptions()):
            pass
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(3_000) < peak(1_000) + 500_000


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.save(file, PIXELS),
        lambda file: np.save(file, np.asfortranarray(PIXELS)),
        lambda file: np.save(file, PIXELS.transpose(0, 3, 1, 2).astype(">f8")),
        lambda file: np.savez_compressed(file, x_train=PIXELS[:1], X_test=PIXELS),
        lambda file: np.savez(file, PIXELS),
    ],
)
def test_array_files_in_any_layout(write, tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        write(file)
    np.testing.assert_array_equal(read(file.name, COLOUR)[0], PIXELS.transpose(0, 3, 1, 2))


def test_a_single_row_needs_no_leading_axis():
    np.testing.assert_array_equal(read(PIXELS[0], COLOUR)[0], PIXELS[:1].transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("array", "expected", "message"),
    [
        (PIXELS / 255, COLOUR, "Give them on that scale"),
        ((PIXELS - 120.3) / 60, COLOUR, "Give them on that scale"),
        (PIXELS, replace(COLOUR, input_range=(0, 16)), "Give them on that scale"),
        (PIXELS[:, :3], COLOUR, r"shape \[5, 3, 6, 3\]"),
        (np.array([[0, 0, 0]] * 4 + [[0, np.inf, 0]]), VECTORS, "inf in row 4"),
        (np.array([[{}, 1, 2]]), VECTORS, "Python objects"),
        (np.full((1, 100), 20_000), IMDB, "outside a vocabulary"),
    ],
)
def test_arrays_that_are_refused(array, expected, message, tmp_path):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "a.npy", expected)


def test_a_truncated_array_or_an_unclear_archive(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.ones((5, 3)))
    with pytest.raises(UsageError, match="ends before its last row"):
        read(save(path, path.read_bytes()[:-1]), VECTORS)
    np.savez(tmp_path / "a.npz", a=np.zeros(3), b=np.ones(3))
    with pytest.raises(UsageError, match="--name"):
        read(tmp_path / "a.npz", VECTORS)
    assert read(tmp_path / "a.npz", VECTORS, name="b")[0].tolist() == [[1, 1, 1]]


def test_a_folder_of_images_in_order(tmp_path, messages):
    (tmp_path / "b").mkdir()
    names = ["a.png", "b/c.BMP", "d.tiff"]
    for name, pixels in zip(names, PIXELS, strict=False):
        Image.fromarray(pixels).save(tmp_path / name)
    save(tmp_path / "notes.txt", "x"), save(tmp_path / "._a.png", "x")
    inputs, labels = read(tmp_path, COLOUR)
    np.testing.assert_array_equal(inputs, PIXELS[:3].transpose(0, 3, 1, 2))
    assert labels == {"file": names, "note": [""] * 3}
    assert "Skipped 1 file of other kinds: notes.txt" in messages.text
    with pytest.raises(UsageError, match=r"e\.png is damaged"):
        read(save(tmp_path / "e.png", "x").parent, COLOUR)


STROKE = np.pad(np.full((2, 2), 255, np.uint8), ((1, 1), (2, 2)))


@pytest.mark.parametrize(
    ("pixels", "note"),
    [
        (STROKE, ""),
        (255 - STROKE, "inverted to light on black"),
        (STROKE.astype(np.uint16) * 257, "reduced from 16 bits to 8"),
        (np.dstack([STROKE] * 3), "converted to grey"),
        (np.dstack([0 * STROKE, STROKE]), "transparency filled with white"),
        (np.dstack([255 | STROKE, STROKE]), "transparency filled with black"),
    ],
)
def test_a_drawing_becomes_light_on_black(pixels, note, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "a.png")
    inputs, labels = read(tmp_path / "a.png", GREY)
    np.testing.assert_array_equal(inputs[0, 0], STROKE)
    assert labels["note"][0].split(";")[0] == note


def test_images_are_turned_resized_and_scaled_like_the_training_ones(tmp_path):
    path, exif = tmp_path / "a.png", Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(np.kron(STROKE, np.ones((9, 9), np.uint8)))).save(path, exif=exif)
    inputs, labels = read(path, GREY)
    np.testing.assert_array_equal(inputs[0, 0] > 127, STROKE > 127)
    assert labels["note"] == ["turned upright; resized to 6 x 4"]
    Image.fromarray(STROKE).save(path)
    assert read(path, replace(GREY, dataset_kind="digits"))[0].max() == 16
    assert read(path, replace(GREY, dataset_kind="arrays", input_range=(0, 1)))[0].max() == 1
    Image.fromarray(STROKE // 17).save(path)
    assert read(path, replace(GREY, dataset_kind="digits"))[0].max() == pytest.approx(15)
    with pytest.raises(UsageError, match="cannot be converted"):
        read(path, replace(GREY, dataset_kind="cifar10_c", input_range=(-2.5, 2.8)))


def test_reviews_as_lines_files_a_column_or_a_list(tmp_path):
    (tmp_path / "imdb").mkdir(), (tmp_path / "reviews").mkdir()
    ranks = {"good": 1, "isn't": 2, "film": 3}
    save(tmp_path / "imdb" / "imdb_word_index.json", json.dumps(ranks))
    texts = ["Good, good FILM!", "isn\u2019t\u00a0good", "zzz"]
    for number, text in enumerate(texts):
        save(tmp_path / "reviews" / f"{number}.txt", text.replace(" ", "\n"))
    lines = save(tmp_path / "r.txt", "\r\n\r\n".join(texts).encode("cp1252"))
    column = save(tmp_path / "r.csv", [["id", "Review"], *enumerate(texts)])
    for source in (lines, tmp_path / "reviews", column, texts):
        ids, labels = read(source, IMDB, data_dir=str(tmp_path))
        assert ids[:, -4:].tolist() == [[1, 4, 4, 6], [0, 1, 5, 4], [0, 0, 1, 2]]
        assert labels["note"] == ["", "", "no known word"]


def test_a_wide_table_is_parsed_in_blocks_of_several_batches(tmp_path):
    names, values = [f"g{i}" for i in range(1001)], np.arange(7 * 1001).reshape(7, -1)
    encoding = TableEncoding(tuple(map(NumberInput, names)))
    wide = Preprocessor(input_shape=(1001,), encoding=encoding)
    path = save(tmp_path / "new.csv", [names, *values.tolist()])
    batches = list(value_batches(path, wide, ReadOptions()))
    assert [found.labels["row"] for found in batches] == [[2, 3], [4, 5], [6, 7], [8]]
    np.testing.assert_array_equal(np.vstack([found.inputs for found in batches]), values)


def test_new_rows_may_be_json_and_a_code_page_is_asked_for(table, tmp_path):
    path = save(tmp_path / "new.jsonl", json.dumps({"town": "Bern", "rooms": 1, "area": 50}))
    assert read(path, table)[0].tolist() == [[50, 1, 1, 0, 0]]
    path = save(
        tmp_path / "new.csv",
        as_csv([["town", "rooms", "area"], ["Казань", 1, 50]]).encode("cp1251"),
    )
    with pytest.raises(UsageError, match="--encoding NAME"):
        read(path, table)
    assert read(path, table, encoding="cp1251")[1]["note"] == ["unseen town: Казань"]
