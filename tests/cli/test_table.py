import shutil
import subprocess
import sys

import pytest

from bdlrun.cli.main import main
from bdlrun.runs.files import read_csv
from bdlrun.runs.search import find_runs
from tests.runs.records import write_run


@pytest.fixture
def runs(tmp_path):
    for method, distance in (("ae", 0.3), ("sae", 0.1)):
        for seed in (0, 1):
            metrics = {"total_variation": distance + seed / 10, "accuracy": 0.5, "nll": 1, "ece": 0}
            folder = tmp_path / "runs" / method / f"seed{seed}"
            write_run(folder, metrics, method, seed, notes=["The data is a copy."])
    return tmp_path / "runs"


def test_every_format_has_the_same_figures_and_the_notes(runs, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["table", str(runs), "--out", str(out)]) == 0
    texts = {
        "*0.1500 ± 0.0500": capsys.readouterr().out,
        "**0.1500 ± 0.0500**": (out / "table.md").read_text(),
        r"\textbf{0.1500 $\pm$ 0.0500}": (out / "table.tex").read_text(),
    }
    for best, text in texts.items():
        assert text.index(best) < text.index("0.3500") < text.index("The data is a copy.")
    best = read_csv(out / "table.csv")[0]
    assert (best["method"], best["seeds"], best["method.budget"]) == ("sae", "2", "1000")
    assert float(best["total_variation_se"]) == pytest.approx(0.05)
    assert (out / "distance_vs_cost.png").exists()


def test_what_cannot_be_counted_is_listed(runs, capsys):
    write_run(runs / "live", {}, seed=2, status="running")
    for name, file, content in [
        ("cut", "run.json", '{"format'),
        ("newer", "run.json", '{"format_version": 99}'),
        ("nan", "metrics.json", '{"nll": NaN}'),
    ]:
        write_run(runs / name, {}, seed=3)
        (runs / name / file).write_text(content)
    shutil.copytree(runs / "ae" / "seed0", runs / "zcopy")
    (runs / "headless" / "checkpoint").mkdir(parents=True)
    (runs / "headless" / "run.log").touch()

    assert main(["table", str(runs)]) == 0
    table, left_out = capsys.readouterr().out.split("Not counted:")
    assert "0.3500 ± 0.0500" in table
    assert len(left_out.strip().splitlines()) == 6
    for name in ("live", "cut", "newer", "nan", "zcopy", "headless"):
        assert str(runs / name) in left_out


def test_a_folder_is_read_once_however_it_is_reached(runs):
    (runs / "loop").symlink_to(runs)
    found = find_runs([runs, runs / "ae", runs / "loop"])
    assert (len(found.results), found.left_out) == (4, [])


def test_nothing_to_show_is_a_mistake(tmp_path, capsys):
    write_run(tmp_path / "live", {}, status="failed")
    assert main(["table", str(tmp_path)]) == 2
    assert "it is failed" in capsys.readouterr().err
    assert main(["table", str(tmp_path / "typo")]) == 2
    assert "is not a folder" in capsys.readouterr().err


def test_a_narrow_terminal_splits_no_number(runs, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")  # no colours
    main(["table", str(runs)])
    printed = capsys.readouterr().out
    assert "*0.1500 ± 0.0500" not in printed
    assert {"*0.1500", "0.3500", "0.0500", "=0.5000"} <= set(printed.split())


def test_torch_is_not_imported(runs):
    code = (
        "import sys; from bdlrun.cli.main import main; "
        "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, "table", runs, "--out", runs], check=True)
