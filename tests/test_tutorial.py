"""The tutorial and the worked examples, as they are written."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

DOCS = Path(__file__).parents[1] / "docs"


def follow(bdlrun, text):
    """Writes and runs the text's code, and returns what each command printed.

    To save time, a sweep's runs write no reports, and a comparison takes one seed by default.
    """
    printed = []
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            (path := Path(re.match(r"# file: (\S+)", code)[1])).write_text(code)
            runpy.run_path(str(path))
            continue
        for command in code.splitlines():
            arguments = shlex.split(command)[1:]
            if "-m" in arguments:
                arguments.append("report.enabled=false")
            if "compare" in arguments and "--seeds" not in arguments:
                arguments += ["--seeds", "1"]
            outcome = bdlrun(*arguments)
            assert outcome.status == 0, outcome.err
            printed.append(outcome.out)
    return printed


def example(title):
    return (DOCS / "examples.md").read_text().partition(f"## {title}")[2].partition("\n## ")[0]


def test_the_tutorial_ends_in_a_latex_table(bdlrun):
    _, priors, _ = follow(bdlrun, (DOCS / "tutorial.md").read_text())
    ranked = [line.split() for line in priors.splitlines() if re.match(r" +\d +mclmc", line)]
    assert ["3" in row[1:] for row in ranked] == [True, True, False, False]
    assert len(pd.read_csv("results/summary.csv")) == 4
    assert r"\toprule" in Path("results/table.tex").read_text()


@pytest.mark.effort(prior_rounds=150, auto_steps=2000)
def test_the_spreadsheet_gives_a_wider_interval_far_from_its_rows(bdlrun):
    follow(bdlrun, example("A spreadsheet"))
    near, far = pd.read_csv("prices.csv").itertuples()
    assert near.prediction == pytest.approx(400, abs=20)
    assert far.std > 3 * near.std


@pytest.mark.effort(prior_rounds=150, auto_steps=2000)
def test_the_skewed_costs_get_nearly_their_true_quantiles_and_tail(bdlrun):
    follow(bdlrun, (DOCS / "questions.md").read_text().partition("Each option adds")[0])
    answers = pd.read_csv("answers.csv")
    assert answers["quantile_0.5"].tolist() == pytest.approx([314, 2322], rel=0.25)
    assert answers["prob_above_2000"].tolist() == pytest.approx([0.010, 0.574], abs=0.1)


def test_the_image_model_tells_dark_pictures_from_bright_ones(bdlrun):
    for number, pixels in enumerate(np.random.default_rng(0).integers(100, size=(16, 20, 20, 3))):
        (folder := Path("pets", ("dark", "light")[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels + 150 * (number % 2)).astype(np.uint8)).save(
            folder / f"{number}.png"
        )
    # Nothing may be downloaded here, so the body is a random one.
    follow(
        bdlrun, example("A pretrained").replace("=DEFAULT", "=null model.start=fresh model.size=32")
    )
    found = pd.read_csv("classes.csv")
    assert (found.prediction == found.file.str.partition("/")[0]).all()


def printed_numbers(capsys):
    return list(map(float, re.findall(r"\d\.\d+", capsys.readouterr().out)))


@pytest.mark.full_length
@pytest.mark.parametrize("title", ["A class for each pixel", "A padded tagger"])
def test_pixels_and_tokens_get_nearly_their_true_probabilities(bdlrun, capsys, title):
    follow(bdlrun, example(title).replace("budget=4000", "budget=1500"))
    (gap,) = printed_numbers(capsys)
    assert gap < 0.06


@pytest.mark.effort(prior_rounds=150, auto_steps=2000)
def test_survival_agrees_with_kaplan_and_meier(bdlrun, capsys, real_data):
    shutil.copy(real_data("real_tables") / "real_tables" / "gbsg.csv", ".")
    # With the example's two decimals, a prediction could print as the end of its interval.
    text = example("Survival times").replace(":.2f}", ":.6f}")
    follow(bdlrun, text.replace("=pid", "=pid report.enabled=false"))
    halves = np.reshape(printed_numbers(capsys), (2, 3))
    assert all(low < predicted < high for predicted, low, high in halves)


@pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")
def test_the_equation_gives_the_rate_of_its_exact_solution(bdlrun, capsys):
    follow(bdlrun, example("A physics-informed").replace("30_000", "6000"))
    rate, _, exact_rate, exact_std = printed_numbers(capsys)
    assert abs(rate - exact_rate) < 2 * exact_std


def test_a_method_of_ones_own_is_compared(bdlrun):
    follow(bdlrun, example("Adding a method"))
    mala = pd.read_csv("mala/summary.csv").set_index("method").loc["mala"]
    assert (mala.passes, mala.total_variation < 0.25) == (500, True)
