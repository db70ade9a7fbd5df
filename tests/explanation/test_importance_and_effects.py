"""Importance and effects, on models whose answers are known."""

import calendar
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from torch import nn

import bdlrun
from bdlrun import likelihoods, methods, priors
from bdlrun.experiment import explaining
from bdlrun.explanation import effects as effects_module
from bdlrun.explanation.importance import ranked
from bdlrun.reporting.figures.canvas import to_svg
from bdlrun.reporting.report.input_panels import input_panels
from bdlrun.runs.result import Result
from bdlrun.settings import EvaluationSettings, MlpSettings, PosteriorSettings, TableSettings
from tests.prediction.runs import fit

pytestmark = pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")
ROWS, NOISE = 1200, 2.0
GRADES = {"=low": -3.0, "$mid$": 0.0, "high": 4.0, "": 1.0}
TERMS = {
    "dose": lambda dose: 5 * np.sin((dose - 200) / 45),
    "age": lambda age: 0.15 * (age - 50),
    "grade": lambda grade: grade.map(GRADES),
    "idle": lambda idle: 0 * idle,
}
# A linear model's Laplace approximation is its exact posterior.
EXACT = methods.Laplace(budget=400, chains=1, draws=100, batch_size=None)
LINEAR = {"model": MlpSettings(hidden=[]), "method": EXACT, "prior": priors.Gaussian(variance=1.0)}


def run_on(folder, rows, target="y", table=None, **keys):
    rows.to_csv(path := folder / "rows.csv", index=False)
    dataset = TableSettings(path=str(path), target=target, **table or {})
    return Result.load(fit(folder / "run", dataset, **LINEAR | keys))


def tables(result):
    importance, effects = (
        pd.read_csv(result.folder / f"{name}.csv") for name in ("importance", "effects")
    )
    return importance.set_index("column"), effects


def training_rows(result, rows):
    split = pd.read_csv(result.folder / "split.csv")
    return rows.iloc[split.row[split.part == "train"]]


def curve(effects, column):
    return effects[effects.column == column].astype({"value": float})


@pytest.fixture(scope="module")
def additive(tmp_path_factory):
    """A network's run on a sum of known terms, and those terms for the training rows."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "dose": rng.uniform(100, 300, ROWS),
            "age": rng.normal(50, 10, ROWS),
            "grade": rng.choice(list(GRADES), ROWS),
            "idle": rng.normal(size=ROWS),
        }
    )
    terms = pd.DataFrame({name: term(rows[name]) for name, term in TERMS.items()})
    rows["y"] = 500 + terms.sum(axis=1) + rng.normal(0, NOISE, ROWS)
    result = run_on(
        tmp_path_factory.mktemp("additive"),
        rows,
        model=MlpSettings(hidden=[12], activation="tanh"),
        likelihood=likelihoods.Gaussian(noise_std="shared"),
        method=methods.MCLMC(budget=6000, chains=2),
    )
    return result, training_rows(result, terms), training_rows(result, rows)


def test_importance_is_each_terms_variance_over_the_noises(additive):
    result, terms, _ = additive
    importance, _ = tables(result)
    assert importance.index.tolist() == ["dose", "grade", "age", "idle"]
    exact = terms.var()[importance.index] / NOISE**2
    assert ((importance.importance - exact).abs() < 3 * importance.error + 0.05 * exact).all()
    assert (importance.error < 0.01 + 0.12 * exact).all()
    assert importance.repeated_by.isna().all()
    assert set(importance.part) == {"test"}


def test_effects_are_the_terms_in_the_users_units_and_labels(additive):
    result, terms, _ = additive
    effects = tables(result)[1]
    labels = {"'=low": "=low", "$mid$": "$mid$", "high": "high", "(missing)": ""}
    misses, are_covered = [], []
    for column, term in TERMS.items():
        found = effects[effects.column == column]
        values = found.value.map(labels) if column == "grade" else found.value.astype(float)
        exact = 500 + terms.drop(columns=column).sum(axis=1).mean() + term(values)
        misses += (found["mean"] - exact).abs().tolist()
        are_covered += exact.between(found.lower, found.upper).tolist()
    assert len(misses) == 3 * 15 + 4
    # The terms span 7 to 10. The network itself is least exact at the ends of the sine.
    assert np.mean(misses) < 0.2
    assert max(misses) < 1.2
    assert np.mean(are_covered) > 0.75
    assert (effects.upper - effects.lower).median() < 0.6


def test_a_curve_is_the_mean_prediction_for_all_training_rows(additive):
    result, _, rows = additive
    posterior, found, ratios = bdlrun.load(result), curve(tables(result)[1], "dose")[::2], []
    for point in found.itertuples():
        by_draw = posterior(rows.assign(dose=point.value))[..., 0].mean(1).numpy()
        assert point.mean == pytest.approx(by_draw.mean(), abs=0.4 * by_draw.std())
        ratios.append((point.upper - point.lower) / (2 * 1.645 * by_draw.std()))
    # A single width rests on a hundred draws and on some of the rows, so it is noisy.
    assert min(ratios) > 0.7
    assert np.mean(ratios) == pytest.approx(1, abs=0.25)


def test_the_report_draws_the_columns_that_matter_and_keeps_their_labels(additive):
    panels = {panel.title: panel for panel in input_panels(additive[0])}
    effects = [f"The effect of {column}" for column in ("dose", "grade", "age")]
    assert list(panels)[:4] == ["Which columns matter", *effects]
    picture = to_svg(panels["The effect of grade"].figure).decode()
    places = [picture.index(f">{label}<") for label in ("high", "(missing)", "$mid$", "=low")]
    assert places == sorted(places)


def test_the_band_is_that_of_the_exact_posterior(tmp_path):
    rng = np.random.default_rng(1)
    rows = pd.DataFrame({"x": rng.normal(size=300), "skewed": rng.exponential(size=300)})
    rows["y"] = rows.x + 10 * rows.skewed + rng.normal(size=300)
    result = run_on(tmp_path, rows, likelihood=likelihoods.Gaussian(noise_std=0.1))
    train, found = training_rows(result, rows), curve(tables(result)[1], "x")
    design = np.c_[train.x, train.skewed, np.ones(len(train))]
    at = np.c_[found.value, np.tile(design[:, 1:].mean(0), (len(found), 1))]
    covariance = np.linalg.inv(design.T @ design) * (0.1 * train.y.std(ddof=0)) ** 2
    mean, std = at @ np.linalg.lstsq(design, train.y)[0], np.sqrt((at @ covariance * at).sum(1))
    # The mean of 64 rows at random would be off by about 15 of these deviations.
    assert (np.abs(found["mean"] - mean) < 0.5 * std).all()
    np.testing.assert_allclose(found.upper - found.lower, 2 * 1.645 * std, 0.25)


def test_a_sample_of_the_rows_does_not_widen_the_band():
    rng = np.random.default_rng(0)
    shared, own = rng.normal(size=(400, 30, 1, 1)), 6 * rng.normal(size=(400, 30, 200, 1))
    by_row = shared + own + 100 * rng.normal(size=(200, 1))
    expected = by_row.mean(2).std(0).mean()
    assert by_row[:, :, :64].mean(2).std(0).mean() > 1.1 * expected
    found = effects_module._as_of_all_rows(by_row[:, :, :64], 200)
    assert found.std(0).mean() == pytest.approx(expected, rel=0.02)
    np.testing.assert_allclose(found.mean(0), by_row[:, :, :64].mean((0, 2)))


def test_columns_that_repeat_one_another_count_and_move_together(tmp_path):
    rng = np.random.default_rng(2)
    size, shop = rng.uniform(1, 3, ROWS), rng.integers(0, 4, ROWS)
    rows = pd.DataFrame({f"side {i}": size + rng.normal(0, 0.003, ROWS) for i in range(3)})
    rows["shop"], rows["floor"] = np.array(list("abcd"))[shop], np.array([3.0, 0, 1, 7])[shop]
    rows["other"] = 0.8 * size + rng.normal(0, 0.4, ROWS)
    rows["y"] = 3 * size + rng.normal(size=ROWS)
    noise = likelihoods.Gaussian(noise_std=1 / rows.y.std())
    keys = {"likelihood": noise, "prior": priors.Gaussian(variance=0.02)}
    result = run_on(tmp_path, rows, table={"split": "random"}, **keys)
    importance, effects = tables(result)
    assert importance.repeated_by.dropna().to_dict() == {
        **{"side 0": "side 1; side 2", "side 1": "side 0; side 2", "side 2": "side 0; side 1"},
        **{"shop": "floor", "floor": "shop"},
    }
    side = importance.loc["side 0"]
    assert side.importance_together == pytest.approx(9 * size.var(), abs=3 * side.error_together)
    assert side.importance < 0.25 * side.importance_together
    found = curve(effects, "side 0")
    assert np.polyfit(found.value, found["mean"], 1)[0] == pytest.approx(3, abs=0.25)
    assert sum("side" in panel.title for panel in input_panels(result)) == 1


def test_the_most_important_of_columns_that_repeat_one_another_stands_for_them():
    keys = "column", "importance", "repeated_by", "importance_together"
    rows = [
        ("age", 0.1, "", ""),
        ("town", 0.05, "latitude", 0.19),
        ("latitude", 0.0, "town", 0.2),
    ]
    table = [dict(zip(keys, row, strict=True)) for row in rows]
    assert [row["column"] for row in ranked(table)] == ["town", "age", "latitude"]


def test_a_date_has_one_importance_and_a_curve_for_its_trend_and_each_cycle(tmp_path):
    rng = np.random.default_rng(3)
    days = pd.Series(pd.date_range("2020-01-01", periods=1461))
    weekly = 2 * np.cos(2 * np.pi * (days.dt.day_of_week - 5) / 7)
    yearly = 3 * np.sin(2 * np.pi * days.dt.day_of_year / 365.25)
    rows = pd.DataFrame({"day": days, "x": rng.normal(size=len(days))})
    rows["y"] = 0.01 * days.index + weekly + yearly + rng.normal(0, 0.2, len(days))
    rows.loc[rng.random(len(rows)) < 0.3, "x"] = np.nan
    keys = {"likelihood": likelihoods.Gaussian(noise_std=0.05), "table": {"split": "random"}}
    result = run_on(tmp_path, rows, **keys)
    importance, effects = tables(result)
    assert importance.index.tolist() == ["day", "x"]
    by_kind = {kind: rows.set_index("value")["mean"] for kind, rows in effects.groupby("kind")}
    for kind, term, labels in (
        ("week", weekly.groupby(days.dt.day_of_week), calendar.day_name),
        ("year", yearly.groupby(days.dt.month), calendar.month_name[1:]),
    ):
        assert by_kind[kind].index.tolist() == list(labels)
        np.testing.assert_allclose(by_kind[kind] - by_kind[kind].mean(), term.mean(), atol=0.15)
    elapsed = (pd.to_datetime(by_kind["date"].index) - days[0]).days
    np.testing.assert_allclose(by_kind["date"], 0.01 * elapsed, atol=0.15)
    assert len(by_kind["number"]) == 15  # The values that were filled in take up none of them.
    assert all(to_svg(panel.figure) for panel in input_panels(result))


def test_many_labels_take_a_smaller_sample_of_rows_and_lose_no_curve(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    codes = pd.DataFrame(rng.integers(20, size=(600, 8))).add_prefix("shop")
    rows = codes.map("s{}".format).assign(y=np.sin(codes).sum(axis=1) + rng.normal(0, 0.3, 600))

    def tightly(*arguments):
        # Eight curves of 20 labels fit only if each takes fewer rows than one of 15 values could.
        return effects_module.effects_table(*arguments[:-1], 8 * 20 * 100 * 150)

    monkeypatch.setattr(explaining, "effects_table", tightly)
    keys = {"likelihood": likelihoods.Gaussian(noise_std=0.15), "table": {"split": "random"}}
    _, effects = tables(run_on(tmp_path, rows, **keys))
    assert effects.column.value_counts().to_dict() == dict.fromkeys(codes, 20)


@pytest.mark.parametrize("names", [["no", "yes"], ["_ash", "elm", "oak"]], ids=len)
def test_the_effect_on_classes_is_their_mean_probability(names, tmp_path):
    rng, slopes = np.random.default_rng(4), np.linspace(-1, 1, len(names))
    rows = pd.DataFrame({"x": rng.normal(size=2000), "z": rng.normal(size=2000)})

    def logits(x):
        return np.multiply.outer(x + 2 * rows.z.to_numpy(), slopes)

    noisy = logits(rows.x.to_numpy()) + rng.gumbel(size=(len(rows), len(names)))
    result = run_on(tmp_path, rows.assign(y=np.array(names)[noisy.argmax(1)]))
    importance, effects = tables(result)
    assert importance.index.tolist() == ["z", "x"]
    found = curve(effects, "x")
    assert found["class"].unique().tolist() == names[len(names) == 2 :]
    exact = [
        special.softmax(logits(value), 1)[:, names.index(name)].mean()
        for value, name in zip(found.value, found["class"], strict=True)
    ]
    np.testing.assert_allclose(found["mean"], exact, atol=0.04)
    assert f"{names[len(names) == 2]}" in to_svg(list(input_panels(result))[1].figure).decode()


def test_each_of_several_targets_has_its_own_importance_and_curves(tmp_path):
    rng = np.random.default_rng(5)
    rows = pd.DataFrame({"u": rng.normal(size=600), "v": rng.choice(["a", "b"], 600)})
    rows["heat"] = 100 + 20 * (rows.u + rng.normal(size=600))
    rows["cold"] = (rows.v == "b") * 4 + rng.normal(size=600)
    keys = {"likelihood": likelihoods.Gaussian(noise_std="shared"), "table": {"test_share": 0.4}}
    result = run_on(tmp_path, rows, ["heat", "cold"], **keys, method=methods.MCLMC(budget=2000))
    importance, effects = tables(result)
    by_target = importance.loc[["u", "v"], ["importance_for_heat", "importance_for_cold"]]
    np.testing.assert_allclose(by_target, [[1, 0], [0, 4]], rtol=0.25, atol=0.05)
    np.testing.assert_allclose(importance.importance[["u", "v"]], by_target.sum(axis=1), atol=0.1)
    means = effects[effects.column == "v"].set_index(["target", "value"])["mean"]
    np.testing.assert_allclose(means["cold"], [0, 4], atol=0.3)
    np.testing.assert_allclose(means["heat"], [100, 100], atol=5)
    assert all(to_svg(panel.figure) for panel in input_panels(result))


def test_a_censored_row_counts_by_its_chance_of_a_larger_target(tmp_path):
    rng = np.random.default_rng(7)
    x = rng.normal(size=2000)
    time = 10 + 2 * x + rng.normal(size=len(x))
    rows = pd.DataFrame({"x": x, "y": time.clip(max=9.5), "seen": (time < 9.5).astype(int)})
    keys = {"likelihood": likelihoods.Gaussian(noise_std="shared"), "table": {"event": "seen"}}
    importance, effects = tables(run_on(tmp_path, rows, **keys, method=methods.MCLMC(budget=1500)))

    def nll(x):
        truth = stats.norm(10 + 2 * x)
        return -np.where(rows.seen, truth.logpdf(rows.y), truth.logsf(rows.y)).mean()

    assert importance.index.tolist() == ["x"]
    exact = nll(rng.permutation(x)) - nll(x)
    assert importance.importance["x"] == pytest.approx(exact, rel=0.25)
    as_if_observed = np.mean(
        (rows.y - 10 - 2 * rng.permutation(x)) ** 2 - (rows.y - 10 - 2 * x) ** 2
    )
    assert as_if_observed / 2 != pytest.approx(exact, rel=0.1)
    found = curve(effects, "x")
    np.testing.assert_allclose(found["mean"], 10 + 2 * found.value, atol=0.3)


def test_the_effect_on_a_count_is_for_one_unit_of_its_exposure(tmp_path):
    rng = np.random.default_rng(8)
    rows = pd.DataFrame({"x": rng.uniform(-1, 1, 800), "years": rng.uniform(1, 40, 800)})
    rows["y"] = rng.poisson(rows.years * 0.3 * np.exp(rows.x))
    keys = {"likelihood": likelihoods.Poisson(), "table": {"exposure": "years"}}
    importance, effects = tables(run_on(tmp_path, rows, **keys, method=methods.MCLMC(budget=1500)))
    exact = rows.years.mean() * 0.3 * np.cov(rows.x, np.exp(rows.x))[0, 1]
    assert importance.importance["x"] == pytest.approx(exact, abs=3 * importance.error["x"])
    assert set(effects.target) == {"y per unit of years"}
    np.testing.assert_allclose(effects["mean"], 0.3 * np.exp(effects.value), 0.1)


def test_a_vector_observation_is_scored_as_a_whole(tmp_path):
    inputs, tril = torch.randn(800, 2), torch.tensor([[1.0, 0.0], [0.8, 0.6]])
    targets = inputs[:, :1] * torch.tensor([1.0, 0.0]) + torch.randn(800, 2) @ tril.T
    keys = "reference=none", "report.enabled=false", "dataset.standardize=inputs"
    result = bdlrun.fit(
        nn.Linear(2, 2),
        inputs,
        targets,
        *keys,
        f"run_dir={tmp_path}",
        "likelihood.outputs=2",
        method=methods.MCLMC(budget=600),
        prior=LINEAR["prior"],
        likelihood=lambda outputs: torch.distributions.MultivariateNormal(outputs, scale_tril=tril),
    )
    importance, effects = tables(result)
    # With independent targets it would be 1. The second target tells of the first one's noise.
    np.testing.assert_allclose(importance.importance, [1 / 0.6**2, 0], rtol=0.25, atol=0.05)
    assert effects.target.nunique() == 2


SMALL = pd.DataFrame(np.random.default_rng(6).normal(size=(60, 3)), columns=["a", "b", "y"])


def test_hidden_test_targets_have_no_say(tmp_path):
    keys = {"evaluation": EvaluationSettings(hide_test_scores=True)}
    found = []
    for name, shift in (("first", 0), ("second", 5)):
        (folder := tmp_path / name).mkdir()
        SMALL[50:].assign(y=SMALL.y + shift).to_csv(test := folder / "test.csv", index=False)
        found.append(tables(run_on(folder, SMALL[:50], table={"test_path": str(test)}, **keys))[0])
    pd.testing.assert_frame_equal(*found)
    assert set(found[0].part) == {"train"}


def test_a_single_draw_has_curves_without_a_band(tmp_path):
    result = run_on(tmp_path, SMALL.assign(y=SMALL.y + 3 * SMALL.a), method=replace(EXACT, draws=1))
    effects = tables(result)[1]
    assert effects["mean"].notna().all()
    assert effects.lower.isna().all()
    assert "credible" not in list(input_panels(result))[1].caption


def why_left_out(result):
    assert not (result.folder / "importance.csv").exists()
    (panel,) = input_panels(result)
    return panel.caption


def test_a_run_that_cannot_have_them_finishes_and_says_why(tmp_path, monkeypatch):
    for name in ("draws", "cost"):
        (tmp_path / name).mkdir()
    result = run_on(tmp_path / "draws", SMALL, posterior=PosteriorSettings(max_bytes=0))
    assert "posterior.max_bytes" in why_left_out(result)
    monkeypatch.setattr(explaining, "_MOST_FOR_IMPORTANCE", 50)
    assert "would take longer than the run" in why_left_out(run_on(tmp_path / "cost", SMALL))


class Picky(nn.Linear):
    """It refuses any batch that is larger than the data."""

    def forward(self, x):
        if len(x) > len(SMALL):
            raise ValueError("no such rows")
        return super().forward(x)


def test_a_module_that_refuses_shuffled_rows_keeps_its_run(tmp_path):
    inputs, targets = (torch.tensor(SMALL[key].to_numpy()).float() for key in (["a", "b"], "y"))
    keys = "reference=none", "report.enabled=false", f"run_dir={tmp_path}"
    result = bdlrun.fit(Picky(2, 1), inputs, targets, *keys, method=EXACT, prior=LINEAR["prior"])
    assert "no such rows" in why_left_out(result)
