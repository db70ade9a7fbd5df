import csv
import io

import numpy as np
import pandas as pd
import pytest

from bdlrun.cli.main import main
from bdlrun.data.new_rows import batch
from bdlrun.methods import DeepEnsemble
from bdlrun.settings import TableSettings
from tests.data.tables import save, save_workbook
from tests.prediction.runs import fit, own_predictions

CLASSES = ["$x_1$", "<script>", "=1+1"]
ROWS = [["=id", "@x", "kind"], *([f"+h{i}", i % 3 + i / 100, CLASSES[i % 3]] for i in range(30))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    train, test = save(folder / "train.csv", ROWS), save(folder / "new.csv", ROWS[:10])
    dataset = TableSettings(path=str(train), test_path=str(test), target="kind")
    fit(folder / "run", dataset, method=DeepEnsemble(budget=200, epochs=100, holdout=0))
    return folder


def predict(*arguments):
    return main(["predict", *map(str, arguments)])


def test_the_file_reproduces_the_run_and_holds_no_formula(folder, tmp_path, capsys):
    out = tmp_path / "made" / "out.csv"
    assert predict(folder / "run", folder / "new.csv", "--out", out, "--keep", "=id") == 0
    assert "Wrote 9 predictions" in capsys.readouterr().out
    header, *rows = csv.reader(io.StringIO(out.read_text()))
    assert header == [
        *("prediction", "prob_$x_1$", "prob_<script>", "prob_=1+1"),
        *("uncertainty", "data_uncertainty", "model_uncertainty", "'=id", "row", "note"),
    ]
    probs = own_predictions(folder / "run")["probs"]
    np.testing.assert_allclose(np.array([row[1:4] for row in rows], float), probs, atol=1e-6)
    shown = ["$x_1$", "<script>", "'=1+1"]
    assert [row[0] for row in rows] == [shown[i] for i in probs.argmax(1)]
    assert "'=1+1" in [row[0] for row in rows]
    assert [row[7] for row in rows] == [f"'+h{i}" for i in range(9)]
    assert predict(folder / "run", folder / "new.csv", "--keep", "=id") == 0
    assert capsys.readouterr().out == out.read_text()


@pytest.mark.parametrize("name", ["new.csv", "train.csv", "run/curve.csv", "run", "out.xlsx"])
def test_nothing_needed_is_replaced(name, folder, tmp_path, capsys):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    link = tmp_path / f"link-{name.replace('/', '-')}"
    link.symlink_to(folder / name)
    for out in (folder / name, link):
        assert predict(folder / "run", folder / "new.csv", "--out", out) == 2
        assert "--out" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_late_fault_leaves_the_earlier_output_whole(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(batch, "_MOST_ROWS_IN_A_BATCH", 4)
    source, out = save(tmp_path / "new.csv", [*ROWS, ["z", "oops", ""]]), tmp_path / "out.csv"
    save(out, "earlier")
    assert predict(folder / "run", source, "--out", out) == 2
    assert "'oops' in row 32" in capsys.readouterr().err
    assert (out.read_text(), sorted(tmp_path.iterdir())) == ("earlier", [source, out])


@pytest.mark.full_length
def test_a_spreadsheet_gives_good_intervals_in_two_commands(real_data, tmp_path):
    table = np.loadtxt(real_data("uci") / "uci/standard/energy/data/data.txt")
    header = [*(f"X{i}" for i in range(1, 9)), "Y1", "Y2"]
    rows = [[*row, row[-1] + 3] for row in table.tolist()]
    book = save_workbook(tmp_path / "energy.xlsx", data=[header, *rows], spare=[])
    run, out = tmp_path / "run", tmp_path / "out.csv"
    keys = [f"dataset.path={book}", "dataset.target=Y1", "dataset.ignore=Y2", f"run_dir={run}"]
    assert main(["dataset=table", *keys, "method.seconds=5", "report.enabled=false"]) == 0
    assert predict(run, book, "--out", out, "--keep", "Y1") == 0

    found, own = pd.read_csv(out), own_predictions(run)
    test = found.iloc[[np.abs(found.prediction - mean).argmin() for mean in own["mean"]]]
    np.testing.assert_allclose(test.Y1, own["targets"])
    assert np.sqrt(np.mean(np.square(test.prediction - test.Y1))) < 1
    assert 0.83 <= test.Y1.between(test.lower, test.upper).mean() <= 0.99
