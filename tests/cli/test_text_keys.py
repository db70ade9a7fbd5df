"""A text key keeps what was typed, and a sweep takes the keys of its own choices."""

import json
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from bdlrun.cli.composition import compose_config
from bdlrun.cli.overrides import as_typed

TABLE = ["dataset=table", "dataset.path=t.csv", "dataset.target=y"]
TEXTS = [
    *("2024_01", "1.10", "007", "1e3", "+5", "TRUE", "nan", "Null", "~/t.csv", "prix (€)"),
    *("f(a,b)", "it's", "a=b;#c", "{x:1}", "C:\\new (1)\\", "'a'b", "plain/text.csv"),
]


def read(override):
    parsed = OverridesParser.create().parse_override(as_typed(override))
    is_sweep = parsed.is_sweep_override()
    return list(parsed.sweep_iterator(parsed._convert_value)) if is_sweep else parsed.value()


@pytest.mark.parametrize("text", TEXTS)
def test_a_text_stays_alone_in_a_list_and_in_a_sweep(text):
    assert read(f"dataset.path={text}") == text
    assert as_typed(as_typed(f"dataset.path={text}")) == as_typed(f"dataset.path={text}")
    assert read(f"dataset.ignore=[1.0, {text}]") == ["1.0", text]
    assert read(f"dataset.sheet=01,{text}") == ["01", text]


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("dataset.test_path=null", None),
        ("dataset.path='a, b'", "a, b"),
        (r"dataset.path=a\,b", "a,b"),
        ("dataset.path=[old] t.csv", "[old] t.csv"),
        ("dataset.ignore=[]", []),
        ("dataset.missing=[null,#N/A,'a],b']", ["null", "#N/A", "a],b"]),
        ("dataset.target=[1.10,b],c", [["1.10", "b"], "c"]),
        ("dataset.target=choice(1.10,1.20)", ["1.10", "1.20"]),
        ("dataset.target=range(1,3)", [1, 2]),
        ("prior.variance=1_0", 10),
    ],
)
def test_hydras_own_grammar_still_holds(override, value):
    assert read(override) == value


def test_text_keys_of_every_kind_reach_the_settings():
    keys = ["dataset.target=1.10", "report.along=1.10", "+shifts.later=2025_01", "seed=3"]
    keys += ["run_dir=~/${seed}_0", "method=custom", "+every_method.module=1_0"]
    config = compose_config([*TABLE, *keys])
    assert (config.dataset.target, config.report.along) == ("1.10", "1.10")
    assert (config.shifts, config.run_dir) == ({"later": "2025_01"}, "~/3_0")
    assert config.method.module == "1_0"


def test_a_sweep_keeps_text_and_takes_the_keys_of_its_choices(bdlrun, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    keys = [
        "reference=none",
        "dataset.train_size=60",
        "report.enabled=false",
        "method.map_epochs=1",
    ]
    swept = ["method=sghmc,sgld", "output_dir=~/2026_01", "+every_method.budget=90"]
    assert bdlrun("-m", *keys, *swept).status == 0
    jobs = sorted(Path("home/2026_01/sweeps").glob("*/*/job.json"))
    chosen = [json.loads(job.read_text())["overrides"] for job in jobs]
    assert [[o for o in own if o.startswith("method=")] for own in chosen] == [
        ["method=sghmc"],
        ["method=sgld"],
    ]
    assert not Path("~").exists()


def test_a_key_of_only_some_swept_methods_names_the_one_that_lacks_it(bdlrun):
    outcome = bdlrun("-m", "method=sghmc,hmc", "method.friction=2")
    assert outcome.status == 2
    assert "For method=hmc: There is no config key method.friction" in outcome.err
    assert "+every_method.friction=" in outcome.err
