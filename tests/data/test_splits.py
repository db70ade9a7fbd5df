"""Which rows of a table are set aside: by group, by time or at random."""

import numpy as np
import pandas as pd
import pytest

import bdlrun
from bdlrun.data.own.table.clustering import Sample
from bdlrun.errors import UsageError
from tests.data.tables import load

DAYS = pd.date_range("2021-03-01", periods=120).strftime("%Y-%m-%d").to_numpy()
PEOPLE = np.repeat(np.arange(1, 21), 6)
AGES = np.random.default_rng(0).integers(20, 80, 21)[PEOPLE]
SHUFFLE = np.random.default_rng(1).permutation(120)
WORDS = np.array([chr(64 + n) * 3 for n in PEOPLE])
# A quantity that is 0 in half of the rows.
BONUS = np.r_[np.zeros(60, int), np.arange(60) // 4 + 1]


def alike(units, seed):
    """A measurement whose intraclass correlation within the units is 0.9."""
    rng = np.random.default_rng(seed)
    return (3 * rng.normal(size=units.max() + 1)[units] + rng.normal(size=len(units))).round(3)


@pytest.fixture
def split(tmp_path):
    """The dataset, and its table with the `part` of each row."""

    def made(columns, **keys):
        rng = np.random.default_rng(2)
        table = pd.DataFrame(columns)
        table = table.assign(x=rng.normal(size=len(table)))
        if "y" not in table:
            table["y"] = rng.normal(size=len(table)).round(6)
        table.to_csv(tmp_path / "t.csv", index=False)
        dataset = load(tmp_path / "t.csv", "y", **keys)
        return dataset, table.assign(part=pd.Series(dataset.row_parts))

    return made


def stays_together(table, column):
    return table.groupby(column).part.nunique().max() == 1


def is_in_time(table, column):
    ends = table.groupby("part")[column].agg(["min", "max"]).loc[["train", "validation", "test"]]
    return (ends["max"].to_numpy()[:-1] < ends["min"].to_numpy()[1:]).all()


@pytest.mark.parametrize(
    "columns",
    [
        {"patient_id": PEOPLE[SHUFFLE]},
        {"PatientID": [f"{n:03}" for n in PEOPLE]},
        {"subject#": PEOPLE},
        {"store_id": PEOPLE[SHUFFLE]},
        {"speaker": np.array(list("abcdef"))[PEOPLE % 6], "pitch": 100 + 10 * (PEOPLE % 6 // 2)},
        {"Chick": PEOPLE, "age": AGES},
        {"name": [chr(64 + n) * 3 for n in PEOPLE[SHUFFLE]], "age": AGES[SHUFFLE]},
        {"specimen": [f"K-{n}" for n in PEOPLE]},
        {"participant": PEOPLE, "visit_id": np.arange(120) % 12},
        {"id": np.arange(120) * 14 // 15},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_a_repeated_identifier_keeps_its_rows_together(split, columns):
    name = next(iter(columns))
    dataset, table = split(columns, validation=0.2)
    assert stays_together(table, name)
    assert 20 <= len(dataset.test) <= 40
    assert not any(feature.startswith(name) for feature in dataset.feature_names)
    assert f"Split: by group, since the identifier {name!r} repeats" in "\n".join(dataset.notes)


@pytest.mark.parametrize(
    "columns",
    [
        {"rooms": PEOPLE},
        {"patients": PEOPLE[SHUFFLE]},
        {"hour": PEOPLE, "is_night": PEOPLE < 7},
        {"admission_type_id": PEOPLE},
        {"site_id": np.arange(120) % 3},
        {"Family": PEOPLE % 4 + 1},
        {"child6": PEOPLE % 4},
        {"maker": [chr(64 + n) * 3 for n in PEOPLE], "origin": np.where(PEOPLE % 2, "US", "EU")},
        {"lipid": PEOPLE},
        {"key": np.arange(120) % 12},
        {"subject": np.array(["Maths", "Art", "Music", "Latin", "Sport"])[PEOPLE % 5]},
        {"town": [f"T{n}" for n in PEOPLE], "height": AGES},
        {"model": [f"m{n}" for n in PEOPLE[SHUFFLE]]},
        {"patient_id": np.arange(120)},
        {"day": DAYS[SHUFFLE]},
        {"date_of_birth": DAYS},
        {"time": np.arange(120) / 2},
        {"bonus": BONUS[SHUFFLE], "a": AGES[6 * BONUS[SHUFFLE]], "b": BONUS[SHUFFLE] % 2},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_categories_counts_and_unordered_dates_are_split_at_random(split, columns):
    dataset, _ = split(columns)
    assert dataset.fingerprint == split(columns, split="random")[0].fingerprint
    assert any(note.startswith("Split: random, since") for note in dataset.notes)


@pytest.mark.parametrize("correlation", [0, 0.3, 0.8])
def test_clustering_is_the_intraclass_correlation_of_the_ranks(correlation):
    rng = np.random.default_rng(0)
    units = rng.permutation(6000) // 3
    own, shared = rng.normal(size=(2, 6000))
    values = correlation**0.5 * shared[units] + (1 - correlation) ** 0.5 * own
    # The second column is a smooth function of the labels, as it would be of a quantity.
    sample = Sample([pd.Series(values), pd.Series(units + rng.normal(size=6000))])
    spearman = 6 / np.pi * np.arcsin(correlation / 2)
    np.testing.assert_allclose(sample.clustering(units).correlations, [spearman, 0], atol=0.06)


@pytest.mark.parametrize("order", [np.arange(120), SHUFFLE], ids=["in blocks", "shuffled"])
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("MouseID", "{unit}_{copy}"),
        ("file", "scan-{unit}-{copy}.png"),
        ("well", "M{unit}r{copy}"),
        ("sample", "rep{copy}_{unit}"),
        ("id", "{unit}.{copy}"),
    ],
)
def test_replicates_stay_with_the_stem_of_their_name(split, name, pattern, order):
    names = [pattern.format(unit=7 * n + 300, copy=i % 6 + 1) for i, n in enumerate(PEOPLE)]
    columns = {name: np.array(names)[order], "protein": alike(PEOPLE, 3)[order]}
    for keys in ({}, {"group": name}):
        dataset, table = split(columns, **keys)
        assert stays_together(table, PEOPLE[order])
        assert f"the stem of {name!r}" in "\n".join(dataset.notes)
        assert dataset.feature_names == ("protein", "x")


def test_replicates_are_found_in_row_names_that_have_no_header(split):
    names = [f"{7 * n + 300}_{i % 6 + 1}" for i, n in enumerate(PEOPLE)]
    dataset, table = split({"": names, "protein": alike(PEOPLE, 3)})
    assert stays_together(table, PEOPLE)
    assert "the stem of the row names" in "\n".join(dataset.notes)


def test_a_stem_is_no_group_if_its_rows_are_unrelated_or_it_is_a_date_or_the_class(split):
    names = [f"{n}_{i}" for i, n in enumerate(PEOPLE)]
    assert not stays_together(split({"id": names})[1], PEOPLE)
    days = np.array([f"{n % 12 + 1}/{n + 8}/{1900 + i}" for i, n in enumerate(PEOPLE)])
    days[:6] = "1/-9/1900"
    columns = {"began": days[SHUFFLE], "size": alike(PEOPLE, 3)[SHUFFLE]}
    assert not stays_together(split(columns, ignore="began")[1], PEOPLE[SHUFFLE])
    columns = {"id": names, "size": alike(PEOPLE, 3), "y": WORDS}
    assert not stays_together(split(columns)[1], PEOPLE)


def test_the_rows_show_an_identifier_under_any_name_and_in_any_order(split):
    units = np.random.default_rng(0).permutation(np.r_[0:60, np.arange(240) ** 2 // 960])
    traits = np.random.default_rng(1).normal(size=(2, 60)).round(3)[:, units]
    _, table = split({"v1": units + 1, "v2": traits[0], "v3": traits[1]})
    assert stays_together(table, "v1")
    years = np.sort(np.random.default_rng(2).integers(1990, 2020, 300))
    _, table = split({"v1": units + 1, "v2": traits[0], "v3": traits[1], "year": years})
    assert table.year[table.part == "train"].max() < table.year[table.part == "test"].min()
    assert stays_together(split({"v1": PEOPLE, "v2": alike(PEOPLE, 3)})[1], "v1")


def test_a_quantity_or_a_category_that_explains_other_columns_stays_an_input(split):
    rng = np.random.default_rng(0)
    steps = np.repeat(np.arange(120), 5)
    breeds = np.minimum(rng.geometric(0.15, 600), 20)
    for name, labels, size, y in [
        ("depth", steps, steps + rng.normal(size=600), np.sin(steps / 20)),
        ("breed", WORDS[6 * breeds - 1], alike(breeds, 3), alike(breeds, 4)),
    ]:
        dataset, _ = split({name: labels, "size": size, "y": y})
        assert "Split: random" in "\n".join(dataset.notes)


def test_where_the_rows_cannot_tell_the_run_asks_and_each_answer_works(split):
    columns = {"farm": WORDS, "y": alike(PEOPLE, 4)}
    with pytest.raises(UsageError, match=r"dataset.group=farm.*dataset.split=random"):
        split(columns)
    assert stays_together(split(columns, group="farm")[1], "farm")
    assert stays_together(split(columns, split="group")[1], "farm")
    for keys in ({"split": "random"}, {"categories": "farm"}):
        assert not stays_together(split(columns, **keys)[1], "farm")
    # The answer would change no score if the farms had no bearing, or there were no test rows.
    assert not stays_together(split({"farm": WORDS})[1], "farm")
    assert len(split(columns, test_share=0)[0].train) == 120


def test_an_identifier_is_found_among_many_columns_of_counts(split):
    counts = np.random.default_rng(0).poisson(4, (300, 120))
    genes = [(f"gene{i}", column) for i, column in enumerate(counts)]
    dataset, _ = split(dict(genes))
    assert "Split: random" in "\n".join(dataset.notes)
    assert stays_together(split(dict([*genes[:150], ("donor", PEOPLE), *genes[150:]]))[1], "donor")


def test_of_nested_identifiers_the_outer_one_is_kept_together(split):
    _, table = split({"scan_id": np.arange(120) // 2, "lesion_id": PEOPLE})
    assert stays_together(table, "lesion_id")


def test_an_ignored_identifier_still_groups_and_a_declared_category_does_not(split):
    assert stays_together(split({"user": PEOPLE}, ignore="user")[1], "user")
    assert not stays_together(split({"user": PEOPLE}, categories="user")[1], "user")
    dataset, table = split({"rooms": PEOPLE}, group="rooms", numbers="rooms")
    assert stays_together(table, "rooms")
    assert "rooms" in dataset.feature_names


def test_seeds_give_other_groups_with_the_same_shares_of_classes(split):
    columns = {"patient": PEOPLE, "y": np.where(PEOPLE <= 4, "ill", "well")}
    tables = [split(columns, seed=seed)[1] for seed in range(4)]
    tested = [table[table.part == "test"] for table in tables]
    assert len({frozenset(each.patient) for each in tested}) == 4
    assert {(len(each), (each.y == "ill").sum()) for each in tested} == {(30, 6)}


def test_a_group_with_most_rows_stays_in_training(split):
    for seed in range(4):
        dataset, _ = split({"user_id": np.maximum(PEOPLE, 12)}, seed=seed)
        assert len(dataset.test) == 30


@pytest.mark.parametrize(
    "days",
    [
        DAYS,
        DAYS[::-1],
        DAYS[np.arange(120) // 7],
        DAYS[np.r_[0:87, 93:86:-1, 94:120]],
        np.tile(DAYS[:40], 3),
    ],
    ids=["rising", "falling", "tied", "nearly ordered", "stacked"],
)
def test_a_file_ordered_by_date_is_tested_on_its_latest_rows(split, days):
    columns = {"day": days, "shop": np.repeat(["a", "b", "c"], 40)}
    dataset, table = split(columns, validation=0.2, seed=3)
    assert is_in_time(table, "day")
    assert abs(len(dataset.test) - 30) <= 3
    assert "Split: by time" in "\n".join(dataset.notes)


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        ({"year": 1990 + PEOPLE}, {}),
        ({"n": PEOPLE, "year": 2020 + PEOPLE // 12, "month": PEOPLE % 12 + 1}, {"numbers": "n"}),
        ({"day": DAYS}, {"ignore": "day"}),
        ({"day": DAYS[SHUFFLE]}, {"split": "time"}),
        ({"step": SHUFFLE, "user": PEOPLE}, {"time": "step"}),
    ],
)
def test_other_ways_to_a_split_by_time(split, columns, keys):
    assert is_in_time(split(columns, validation=0.2, **keys)[1], next(iter(columns)))


@pytest.mark.parametrize("lengths", [[16, 1, 16, 2, 16, 16, 1, 16], [5] * 20], ids=["few", "all"])
def test_short_series_do_not_hide_the_order_of_a_panel(split, lengths):
    countries = np.repeat(WORDS[::6][: len(lengths)], lengths)
    years = np.concatenate([2015 - np.arange(length) for length in lengths])
    assert is_in_time(split({"country": countries, "year": years}, validation=0.2)[1], "year")
    dataset, _ = split({"country": countries, "year": np.random.default_rng(0).permutation(years)})
    assert "Split: random" in "\n".join(dataset.notes)


def test_a_panel_keeps_groups_together_and_tests_on_those_that_began_latest(split):
    staggered = {"customer": PEOPLE[np.argsort(np.arange(120) + 9 * (SHUFFLE % 2))], "day": DAYS}
    _, table = split(staggered, validation=0.2)
    assert stays_together(table, "customer")
    assert is_in_time(table.drop_duplicates("customer"), "day")
    balanced = {"store_id": np.arange(120) % 12, "day": DAYS[np.arange(120) // 12]}
    assert stays_together(split(balanced)[1], "store_id")
    assert is_in_time(split(balanced, split="time", validation=0.2)[1], "day")


def test_subsets_and_held_out_rows_follow_the_split(split):
    dataset, table = split({"patient": PEOPLE}, train_size=40)
    assert sorted(table[table.part == "train"].patient.value_counts()) == [4] + [6] * 6
    held_out, fitted = (
        set(table[table.part == "train"].patient.iloc[rows])
        for rows in dataset.training_rows().held_out(11, np.random.default_rng(0))
    )
    assert (len(held_out), len(fitted), held_out & fitted) == (2, 5, set())

    dataset, table = split({"day": DAYS[::-1]}, train_size=40)
    assert table[table.part == "train"].day.tolist() == DAYS[89:49:-1].tolist()
    assert dataset.training_rows().held_out(4, np.random.default_rng(0))[0].tolist() == [0, 1, 2, 3]

    dataset, _ = split({"day": DAYS}, split="random")
    held_out, _ = dataset.training_rows().held_out(9, np.random.default_rng(5))
    assert held_out.tolist() == sorted(np.random.default_rng(5).permutation(90)[:9])


def test_with_a_test_file_validation_rows_are_still_whole_groups(split, tmp_path):
    (tmp_path / "new.csv").write_text("patient,x,y\n3,0.5,0.5\n77,0.1,0.2\n")
    dataset, table = split({"patient": PEOPLE}, test_path=str(tmp_path / "new.csv"), validation=0.2)
    assert stays_together(table, "patient")
    assert table.part.value_counts().to_dict() == {"train": 96, "validation": 24}
    assert "In 1 row of dataset.test_path, 'patient' is a group" in "\n".join(dataset.notes)


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({"rooms": PEOPLE}, {"split": "group"}, "dataset.group=NAME"),
        ({"rooms": PEOPLE}, {"split": "time"}, "dataset.time=NAME"),
        ({"rooms": PEOPLE}, {"group": "room"}, "Did you mean 'rooms'"),
        ({"rooms": PEOPLE}, {"group": "rooms", "split": "random"}, "null with"),
        ({"rooms": PEOPLE * 0}, {"group": "rooms"}, "one group"),
        ({"day": ["", *DAYS[SHUFFLE]]}, {"time": "day"}, "no time in row 2"),
    ],
)
def test_a_split_that_cannot_be_made(split, columns, keys, message):
    with pytest.raises(UsageError, match=message):
        split(columns, **keys)


def test_the_row_numbers_of_a_file_sorted_by_class_are_a_question(split):
    columns = {"obs": np.arange(1, 121), "y": np.repeat(["a", "b", "c"], 40)}
    with pytest.raises(UsageError, match=r"'obs'.*give the target away"):
        split(columns)
    assert split(columns, ignore="obs")[0].feature_names == ("x",)
    assert split(columns, numbers="obs")[0].feature_names == ("obs", "x")
    assert split(columns | {"y": columns["y"][SHUFFLE]})[0].feature_names == ("obs", "x")


def test_a_run_writes_its_split_and_predicts_for_dates(split, tmp_path):
    sales = np.where(np.arange(120) == 5, np.nan, np.arange(120) / 8)
    _, table = split({"day": DAYS, "y": sales})
    keys = ["dataset=table", f"dataset.path={tmp_path / 't.csv'}", "dataset.target=y"]
    keys += ["dataset.validation=0.1", "method=map", "method.epochs=2", f"output_dir={tmp_path}"]
    result = bdlrun.run(*keys, "reference=none", "report.enabled=false")
    written = pd.read_csv(result.folder / "split.csv")
    assert list(written) == ["row", "part"]
    assert written.row.tolist() == [*range(5), *range(6, 120)]
    assert written.part.tolist() == ["train"] * 80 + ["validation"] * 9 + ["test"] * 30

    latest, posterior = table[90:], bdlrun.load(result.folder)
    stamps = pd.to_datetime(latest.day)
    for days in (latest.day, stamps, stamps.dt.strftime("%m/%d/%Y")):
        found = posterior.predict_frame(latest.assign(day=days)).prediction
        np.testing.assert_allclose(found, result.predictions()["mean"], rtol=1e-4)
    with pytest.raises(UsageError, match="could be 2021-07-01 or 2021-01-07"):
        posterior.predict_frame(latest[:1].assign(day="01/07/2021"))
