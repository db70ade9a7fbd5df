from dataclasses import replace

import numpy as np
import pytest

from bdlrun.data import Dataset, Split
from bdlrun.data.own.table import values as table_values
from bdlrun.data.references.predictions import read_predictions
from bdlrun.errors import UsageError
from bdlrun.preprocessing.preprocessor import Preprocessor

PROBS = np.array([[0.125, 0.25, 0.625], [0.7, 0.2, 0.1], [0.05, 0.9, 0.05], [1, 0, 0]])
SAMPLES = np.random.default_rng(0).normal(size=(4, 6))
ROWS = Split(np.zeros((4, 1)), np.array([2, 0, 1, 0]))
PETS = Dataset(
    name="pets",
    task="classification",
    train=ROWS,
    test=ROWS,
    preprocessor=Preprocessor(class_names=("cat", "dog", "eel")),
)
PRICES = Dataset(name="prices", task="regression", train=ROWS, test=ROWS)


def text(values, delimiter=",", row_names=None):
    starts = [f"{name}{delimiter}" for name in row_names] if row_names else [""] * len(values)
    lines = (delimiter.join(map(str, row)) + "\n" for row in values)
    return "".join(start + line for start, line in zip(starts, lines, strict=True))


@pytest.fixture
def read(tmp_path):
    def from_content(content, dataset=PETS):
        if isinstance(content, dict):
            np.savez(path := tmp_path / "given.npz", **content)
        elif isinstance(content, np.ndarray):
            np.save(path := tmp_path / "given.npy", content)
        else:
            path = tmp_path / "given.csv"
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_predictions(path, dataset)

    return from_content


PROBABILITY_FILES = {
    "spaces": text(PROBS, "  "),
    "tabs": text(PROBS, "\t"),
    "decimal commas": text(PROBS, ";").replace(".", ","),
    "bom and crlf": ("\ufeff" + text(PROBS).replace("\n", "\r\n")),
    "cr and blank lines": text(PROBS).replace("\n", "\r\r"),
    "utf-16": text(PROBS, "\t").encode("utf-16"),
    "title and header": "My results\na,b,c\n" + text(PROBS),
    "savetxt header": "# a b c\n" + text(PROBS, " "),
    "pandas header": "0,1,2\n" + text(PROBS),
    "pandas index": ",0,1,2\n" + text(PROBS, row_names=range(4)),
    "r row names": '"a" "b" "c"\n' + text(PROBS, " ", ['"1"', '"2"', '"3"', '"4"']),
    "r row names under numbers": '"0" "1" "2"\n' + text(PROBS, " ", ['"1"', '"2"', '"3"', '"4"']),
    "title with a number": "Run: 5\n\n" + text(PROBS, " "),
    "comment over the header": "# made by me\nEel Dog Cat\n" + text(PROBS[:, ::-1], " "),
    "classes in another order": "Eel,Dog,Cat\n" + text(PROBS[:, ::-1]),
    "bdlrun predict": "prediction,prob_cat,prob_dog,prob_eel,entropy\n"
    + text(np.c_[PROBS, np.ones(4)], row_names=["eel", "cat", "dog", "cat"]),
    "npy": PROBS.astype(np.float32),
    "transposed": PROBS.T,
    "npz": {"probs": PROBS, "targets": ROWS.targets},
}


@pytest.mark.parametrize("form", PROBABILITY_FILES)
def test_probabilities_in_any_form(read, form):
    values = read(PROBABILITY_FILES[form])
    np.testing.assert_allclose(values, PROBS, atol=1e-7)
    assert values.dtype == np.float64


@pytest.mark.parametrize("form", ["spaces", "decimal commas", "pandas index", "r row names"])
def test_plain_numbers_are_not_read_cell_by_cell(read, form, monkeypatch):
    monkeypatch.delattr(table_values, "read_numbers")
    np.testing.assert_allclose(read(PROBABILITY_FILES[form]), PROBS)


@pytest.mark.parametrize("top", ["#2|1\n", '"2"|"1"\n', "|2|1\n"])
def test_numbered_classes_over_row_numbers_give_the_order(read, top):
    content = top + text([[0.25, 0.75]] * 4, "|", range(4))
    assert (
        read(content, PETS.with_preprocessor(class_names=("1", "2")))[:, 0].tolist() == [0.75] * 4
    )


def test_a_point_among_decimal_commas_groups_thousands(read):
    values = read("0,5;1;2;3;4\n" + "1.200;1;2;3;4\n" * 3, PRICES)
    assert values[:, 0].tolist() == [0.5, 1200, 1200, 1200]


def test_a_first_line_of_0_and_1_is_a_header_only_if_it_is_extra(read):
    binary = PETS.with_preprocessor(class_names=("0", "1"))
    assert read("0,1\n" + "0.25,0.75\n" * 4, binary)[:, 0].tolist() == [0.25] * 4
    assert read("0,1\n" + "0.25,0.75\n" * 3, binary)[:, 0].tolist() == [0] + [0.25] * 3


@pytest.mark.parametrize(
    "content",
    [text(SAMPLES), text(SAMPLES.T, " "), text(SAMPLES, row_names=range(4)), {"samples": SAMPLES}],
    ids=["text", "transposed", "row numbers", "npz"],
)
def test_samples_in_any_form(read, content):
    np.testing.assert_array_equal(read(content, PRICES), SAMPLES)


def test_square_samples_need_the_defined_layout_of_npz(read):
    square = np.random.default_rng(0).normal(size=(6, 6))
    dataset = replace(PRICES, test=Split(np.zeros((6, 1)), None))
    np.testing.assert_array_equal(read({"samples": square}, dataset), square)
    with pytest.raises(UsageError, match="square"):
        read(square, dataset)


@pytest.mark.parametrize(
    ("message", "content", "dataset"),
    [
        ("is empty", "", PETS),
        ("'a' in row 1, where a number", "a,b,c\n", PETS),
        ("not text", b"\x00\x01\x02", PETS),
        ("2 rows .* needs 4", text(PROBS[:2]), PETS),
        ("2 columns.* 3 classes", text(PROBS[:, :2]), PETS),
        ("softmax", text(np.log(PROBS + 1e-3)), PETS),
        ("least value -0.5", text([[1.5, -0.5, 0]] * 4), PETS),
        ("'nan' in row 2", text(PROBS).replace("0.7", "nan"), PETS),
        ("'n/a' in row 2", text(PROBS).replace("0.7", "n/a"), PETS),
        ("'0_7' in row 2", text(PROBS).replace("0.7", "0_7"), PETS),
        ("Row 2 .* 2 cells", text(PROBS).replace("0.7,", ""), PETS),
        ("'p' in row 2", "eel,dog,cat\np,p,p\n" + text(PROBS), PETS),
        ("does not count up", "id,cat,dog,eel\n" + text(PROBS, row_names=[3, 1, 2, 0]), PETS),
        ("must hold `probs`.* logits", {"logits": PROBS}, PETS),
        ("not the test targets", {"probs": PROBS, "targets": ROWS.targets[::-1]}, PETS),
        ("Save a matrix", np.stack([PROBS, PROBS]), PETS),
        ("allow_pickle", PROBS.astype(object), PETS),
        ("only 2 values a row", text(SAMPLES[:, :2]), PRICES),
        ("not predictive samples: mean, std", "mean,std,a,b,c,d\n" + text(SAMPLES), PRICES),
        ("'1,200'", "1,200;950;800;700;600\n" * 4, PRICES),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_predictions_are_explained(read, message, content, dataset):
    with pytest.raises(UsageError, match=message):
        read(content, dataset)
