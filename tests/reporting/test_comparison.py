import itertools

import pytest

from bdlrun.core.escaping import for_csv, for_latex, for_markdown
from bdlrun.reporting.tables.comparison import compare, repeats_among
from bdlrun.reporting.tables.comparison_table import comparison_records, comparison_table
from bdlrun.reporting.tables.plot import as_png, distance_against_cost
from bdlrun.reporting.tables.table import as_latex, as_markdown
from bdlrun.runs.files import read_csv, write_csv
from tests.reporting.tables import best_rows, notes_under, warnings_under
from tests.runs.records import write_run


@pytest.fixture
def made(tmp_path):
    numbers = itertools.count()
    return lambda *values, **named: write_run(tmp_path / str(next(numbers)), *values, **named)


def test_seeds_give_a_mean_and_a_standard_error(made):
    (table,) = compare([made({"nll": nll}, seed=seed) for seed, nll in enumerate([1, 2, 6])])
    (row,) = table.contenders
    assert row.scores["nll"].mean == 3
    assert row.scores["nll"].standard_error == pytest.approx((7 / 3) ** 0.5)
    assert "3.0000 ± 1.5275" in as_markdown(comparison_table(table))


@pytest.mark.parametrize(
    "key", ["method.short_epochs", "method_version", "method_code", "evaluation.ece_bins", "ood"]
)
def test_any_other_difference_makes_a_row_and_a_column(key, made):
    (table,) = compare([made({"nll": 1}), made({"nll": 2}, seed=1, settings={key: 7})])
    assert [row.scores["nll"].standard_error for row in table.contenders] == [None, None]
    assert table.setting_columns == [key]


@pytest.mark.parametrize(
    "change",
    [
        {"prior.variance": 2},
        {"dataset.seed": 1},
        {"data": "e" * 64},
        {"model_code": "c"},
        {"reference": "hmc:2"},
    ],
)
def test_another_problem_or_reference_gets_a_table_and_a_title_of_its_own(change, made):
    tables = compare([made({"nll": 1}), made({"nll": 2}, seed=1, settings=change)])
    assert len({table.title for table in tables}) == 2


def test_a_seed_counts_once_however_many_draws_were_stored(made):
    runs = [made({"nll": 1}), made({"nll": 1}, settings={"posterior.max_bytes": 0})]
    (table,) = compare([*runs, made({"nll": 4}, seed=1)])
    assert table.contenders[0].scores["nll"].mean == 2.5
    assert len(list(repeats_among(runs))) == 1


def test_defaults_make_no_columns_and_no_chosen_setting_is_hidden(made):
    runs = [made({"nll": 1}, method) for method in ("map", "ae", "sae", "hmc", "sghmc")]
    (table,) = compare([*runs, made({"nll": 1}, "gibbs", settings={"method.sweeps": 50})])
    assert table.setting_columns == []
    assert "Every gibbs row has sweeps=50." in notes_under(table)

    (table,) = compare([*runs[2:4], made({"nll": 1}, "ae", settings={"method.budget": 200})])
    assert table.setting_columns == ["method.budget"]


def test_validation_ranks_and_test_scores_are_not_marked(made):
    scores = {
        "ae": {"val_nll": 0.5, "nll": 0.1, "total_variation": 0.1},
        "sae": {"val_nll": 0.4, "nll": 0.9, "total_variation": 0.2},
    }
    (table,) = compare([made(scores[kind], kind, seed) for kind in scores for seed in (0, 1)])
    assert [row.method for row in table.contenders] == ["sae", "ae"]
    assert best_rows(table) == {"val_nll": [0], "total_variation": [1]}


def test_validation_also_ranks_priors_on_the_same_data(made):
    scores = {1: 0.5, 2: 0.3, 3: 0.4}
    tables = compare(
        [
            made({"val_nll": nll, "total_variation": 0.1}, settings={"prior.variance": variance})
            for variance, nll in scores.items()
        ]
    )
    assert [row.settings["prior.variance"] for row in tables[-1].contenders] == [2, 3, 1]
    assert "total_variation" not in tables[-1].metrics
    assert len(comparison_records(tables)) == 3


def test_an_invalid_sampler_is_labelled_everywhere_and_never_best(made):
    scores = {
        "gibbs": {"total_variation": 0.1, "accuracy": 1, "valid_sampler": 0},
        "ae": {"total_variation": 0.3, "accuracy": 0.9},
        "sae": {"total_variation": 0.2, "accuracy": 0.8},
    }
    (table,) = compare([made(scores[kind], kind, seed) for kind in scores for seed in (0, 1)])
    assert [row.method for row in table.contenders] == ["sae", "ae", "gibbs"]
    assert best_rows(table) == {"total_variation": [0], "accuracy": [1]}
    _, legend = distance_against_cost(table, "total_variation").axes[0].get_legend_handles_labels()
    for text in (as_markdown(comparison_table(table)), as_latex(comparison_table(table)), legend):
        assert "gibbs (not a valid sampler)" in text
    assert [(row["best"], row["note"]) for row in comparison_records([table])] == [
        ("total_variation", ""),
        ("accuracy", ""),
        ("", "not a valid sampler"),
    ]


def test_a_score_that_one_seed_lacks_has_no_mean(made):
    (table,) = compare([made({"nll": 0.1, "accuracy": 1}), made({"accuracy": 0}, seed=1)])
    assert "nll" not in table.contenders[0].scores
    assert "Row 1: nll is missing" in warnings_under(table)[0]


def test_remarks_name_their_rows_and_are_not_repeated(made):
    notes, gpu = ["The data is a copy."], [{"hardware": "H100", "threads": 1}]
    (table,) = compare(
        [
            made({"nll": 1}, "ae", notes=notes, attempts=gpu),
            made({"nll": 1}, "hmc", 0, notes=notes, warnings=["R-hat is 1.5."]),
            made({"nll": 1}, "hmc", 1, notes=notes, warnings=["R-hat is 2.25."]),
            made({"nll": 1}, "hmc", 2, notes=notes),
        ]
    )
    assert notes_under(table).count(notes[0]) == 1
    assert "seconds are not comparable" in notes_under(table)[-1]
    assert warnings_under(table) == ["Row 2 (2 of 3 runs), in the words of one run: R-hat is 1.5."]


def test_the_plot_shows_each_rows_mean_cost_and_distance(made):
    runs = [made({"w1": w1, "seconds": 10 * w1}, seed=w1) for w1 in (1, 3)]
    (table,) = compare(runs)
    (points,) = distance_against_cost(table, table.distance).axes[0].containers
    assert points.lines[0].get_xydata().tolist() == [[20, 2]]


def test_a_users_text_stays_text(made, tmp_path):
    name = r"=1+1 $\oops_$ a|b"
    (table,) = compare(
        [made({"w1": 1}, settings={"method.note": text}, dataset=name) for text in (name, "-2")]
    )
    write_csv(tmp_path / "table.csv", comparison_records([table]))
    rows = read_csv(tmp_path / "table.csv")
    assert {row["method.note"] for row in rows} == {f"'{name}", "-2"}
    assert rows[0]["table"].startswith("'=")
    assert as_markdown(comparison_table(table)).count(r"=1+1 \$\\oops\_\$ a\|b") == 2
    assert (
        as_latex(comparison_table(table)).count(r"=1+1 \$\textbackslash{}oops\_\$ a\textbar{}b")
        == 2
    )
    assert as_png(distance_against_cost(table, "w1")).startswith(b"\x89PNG")


def test_escapes_leave_plain_text_and_numbers_alone():
    assert [for_csv(text) for text in ("-1.5e3", "a=b", " @x")] == ["-1.5e3", "a=b", "' @x"]
    assert for_markdown("noisy_xor\n_x_") == r"noisy_xor \_x\_"
    assert for_latex("[5%] é") == r"{[}5\%{]} é"
