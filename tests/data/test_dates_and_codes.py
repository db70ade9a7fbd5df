"""Dates as inputs, and numbers that may be codes for a missing value."""

import json
import re
import shlex
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from bdlrun.data.own.table.dates import date_readings
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import TableEncoding
from tests.data.tables import load

DAYS = pd.date_range("2019-12-20", periods=60)
NOISE = np.random.default_rng(0).normal(size=200).round(3)


@pytest.fixture
def table(tmp_path):
    def loaded(columns, **keys):
        frame = pd.DataFrame(columns)
        frame = frame if "y" in frame else frame.assign(y=np.sin(np.arange(len(frame))))
        frame.to_csv(tmp_path / "t.csv", index=False)
        return load(tmp_path / "t.csv", "y", **keys)

    return loaded


@pytest.mark.parametrize(
    "form",
    [
        *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%Y/%m/%d", "%Y%m%d", "%d-%b-%y"),
        *("%B %d, %Y", "%a, %d %b %Y", "%d%b%Y", "%Y-%m-%dT00:00:00Z", "%m/%d/%Y 12:00 AM"),
    ],
)
def test_dates_give_the_same_data_however_they_are_written(table, form):
    dataset, clean = table({"date": DAYS.strftime(form)}), table({"date": DAYS})
    np.testing.assert_array_equal(dataset.train.inputs, clean.train.inputs)
    np.testing.assert_array_equal(dataset.test.inputs[:, 0], np.arange(18295, 18310))


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2024-02-29 18:30:15.5", "2024-02-29 18:30:15.5"),
        ("2024-03-01T01:00:00+05:30", "2024-02-29 19:30"),
        ("2024-03-01T01:00-0030", "2024-03-01 01:30"),
        ("20141013T063000", "2014-10-13 06:30"),
        ("3 Sept 1958 1:05 pm", "1958-09-03 13:05"),
        ("2020-07", "2020-07-01"),
        ("Jul-20", "2020-07-01"),
        ("2020Q3", "2020-07-01"),
        ("Q3 2020", "2020-07-01"),
        ("7/2020", "2020-07-01"),
        ("July 4th, 1976", "1976-07-04"),
        ("2020-Jul-4", "2020-07-04"),
        ("31 Dec 39", "2039-12-31"),
        ("29 Feb 40", "1940-02-29"),
    ],
)
def test_times_zones_months_and_quarters(text, moment):
    days = pd.Timestamp(moment).timestamp() / 86400
    assert date_readings([text])[0] == pytest.approx([days] * 3, abs=1e-8)


@pytest.mark.parametrize("text", ["2023-02-29", "20241301", "2020.05", "2020", "today", "May", ""])
def test_what_is_not_a_date(text):
    assert np.isnan(date_readings([text])).all()


def test_day_and_month_are_never_guessed(table):
    months = pd.date_range("2020-01-01", periods=24, freq="MS")
    columns = {"month": months.strftime("%d/%m/%Y")}
    for keys in ({}, {"ignore": "month"}):
        with pytest.raises(UsageError, match=r"'01/02/2020' in row 3.*dataset.dates=day_first or"):
            table(columns | {"x": NOISE[:24]}, **keys)
    assert table(columns, dates="day_first").test.inputs[-1, 0] == 18962  # 1 December 2021
    assert table(columns, dates="month_first").test.inputs[-1, 0] == 18639  # 12 January 2021
    with pytest.raises(UsageError, match="year_first"):
        table({"day": DAYS.strftime("%y-%m-%d")[:40]})
    with pytest.raises(UsageError, match="mixes the orders"):
        table({"day": ["13/01/2020", "01/13/2020"] * 6})
    with pytest.raises(UsageError, match="'2020-02-30' in row 2, where a date belongs"):
        table({"day": ["2020-02-30", *DAYS.strftime("%F")]})


@pytest.mark.parametrize(
    ("step", "cycles"), [("h", ["day"]), ("D", ["week"]), ("7D", ["year"]), ("YS", [])]
)
def test_a_date_has_the_cycles_that_its_training_rows_show(table, step, cycles):
    dataset = table({"when": pd.date_range("1950-01-01", periods=200, freq=step)})
    assert dataset.preprocessor.encoding.inputs[0].cycles == cycles
    assert dataset.input_shape == (1 + 2 * len(cycles),)
    stored = json.loads(json.dumps(asdict(dataset.preprocessor.encoding)))
    assert TableEncoding.from_dict(stored) == dataset.preprocessor.encoding


def test_equal_weekdays_have_equal_places_in_the_week(table):
    waves = table({"day": DAYS}).train.inputs[:, 1:]
    np.testing.assert_array_equal(waves[7:], waves[:-7])
    assert len(np.unique(waves, axis=0)) == 7


def test_a_date_can_be_a_plain_number_name_the_gap_or_be_left_out(table):
    columns = {"day": DAYS, "x": NOISE[:60]}
    assert table(columns, numbers="day").feature_names == ("day", "x")
    assert table(columns, dates="ignore").feature_names == ("x",)
    dataset = table(columns, split="gap", gap_column="day")
    assert dataset.gap == (0, 18272, 18286)
    assert "where 'day' is from 2020-01-11 to 2020-01-25" in dataset.notes[-1]


def coded(values, *codes):
    values = np.array(values, float)
    for start, code in enumerate(codes):
        values[start::25] = code
    return values


@pytest.mark.parametrize(
    ("columns", "codes"),
    [
        ({"x": NOISE, "y": coded(NOISE + 10, -200)}, [-200]),
        ({"x": coded(np.exp(5 + NOISE).round(), -200)}, [-200]),
        ({"x": coded(NOISE, -9999, 9999)}, [-9999, 9999]),
        ({"x": coded(np.arange(200) % 5, 98, 99)}, [98, 99]),
        ({"x": coded(20 + np.arange(200) % 60, -1)}, [-1]),
        ({"x": coded(NOISE, 1234.5)}, [1234.5]),
    ],
)
def test_a_far_value_that_repeats_is_a_question_with_two_answers(table, columns, codes):
    with pytest.raises(UsageError, match="repeats far from all other values") as refusal:
        table(columns)
    for key, is_kept in (("missing", False), ("measured", True)):
        (answer,) = shlex.split(re.search(rf"'dataset.{key}=.*?'", str(refusal.value))[0])
        dataset = table(columns, **{key: json.loads(answer.partition("=")[2])})
        rows = np.c_[dataset.train.inputs, dataset.train.targets]
        assert np.isin(codes, rows).tolist() == [is_kept] * len(codes)


@pytest.mark.parametrize(
    "values",
    [
        coded(NOISE + 1000, 0, 0, 0),
        np.where(NOISE > 1, np.exp(8 + NOISE), 0),
        np.sign(NOISE.round()),
        coded(np.arange(200) % 8 + 1, 24),
        coded(np.arange(200) % 90, 99),
        np.resize([-5, -2.4, -2.3, -2.2, 0], 200),
        10.0 ** (np.arange(200) % 6),
        np.r_[-9999, NOISE],
    ],
)
def test_zeros_ends_of_a_scale_and_single_outliers_are_no_question(table, values):
    dataset = table({"x": values})
    assert set(np.r_[dataset.train.inputs, dataset.test.inputs].ravel()) == set(values)


def test_a_code_that_is_ordinary_in_another_column_is_missing_in_its_own_only(table):
    columns = {"grade": coded(np.arange(200) % 5, 99), "age": np.arange(200) % 100}
    with pytest.raises(UsageError, match=r'dataset.missing=\["grade:99"\]'):
        table(columns)
    dataset = table(columns, missing="grade:99")
    assert np.r_[dataset.train.inputs, dataset.test.inputs].max(0).tolist() == [4, 99]
