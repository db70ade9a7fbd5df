"""The summary of the `tables` benchmark, from a row for each table, split and model."""

import numpy as np
import pandas as pd
from tables_data import USED_FOR_DEFAULTS

OURS = "bdlrun"
# A model is clearly behind another if its NLL is higher by this many nats.
CLEARLY_BEHIND = 0.05
# The coverage of 90% intervals should lie in this range.
GOOD_COVERAGE = (0.86, 0.94)
# A table has become worse if its NLL has risen by this many standard errors.
ERRORS_FOR_WORSE = 2


def print_summary(runs: pd.DataFrame, before: pd.DataFrame | None) -> None:
    """`before` has the results of another version of bdlrun."""
    tables = {name: _on_common_splits(rows) for name, rows in runs.groupby("table", sort=False)}
    print("Means over the splits, with standard errors. The best has a star.")
    scores = [line for name, rows in tables.items() for line in _score_lines(name, rows)]
    print(pd.DataFrame(scores).fillna("").to_string(index=False), end="\n\n")

    ours = pd.DataFrame(
        _standing(name, rows, before) for name, rows in tables.items() if OURS in set(rows.model)
    )
    if ours.empty:
        return
    print("bdlrun alone. A gap is to the best peer, and `reported nll` is the run's own metric.")
    print(ours.to_string(index=False, na_rep="", float_format="{:.4g}".format), end="\n\n")
    was_used = ours.table.isin(USED_FOR_DEFAULTS)
    groups = {"used to choose the defaults": ours[was_used], "other tables": ours[~was_used]}
    print(pd.DataFrame({title: _counts(group) for title, group in groups.items()}).to_string())


def _on_common_splits(rows: pd.DataFrame) -> pd.DataFrame:
    """Models are compared only on the splits that all of them, or all but one, have finished.

    A peer that fails on a split, as NGBoost may, is then left out of that table.
    """
    models = rows.groupby("split").model.transform("size")
    return rows[models >= models.max() - 1]


def _by_model(rows: pd.DataFrame, score: str) -> pd.DataFrame:
    """A score as splits by models, without the models that lack it."""
    if score not in rows:
        return pd.DataFrame()
    wide = rows.pivot(index="split", columns="model", values=score)
    return wide[rows.model.unique()].dropna(axis=1)


def _score_lines(name: str, rows: pd.DataFrame) -> list[dict[str, object]]:
    lines = []
    for score in ("nll", "crps"):
        if (wide := _by_model(rows, score)).empty:
            continue
        means = wide.mean()
        # With one split, the error can only be that of the mean over its test rows.
        errors = wide.sem() if len(wide) > 1 else _by_model(rows, f"{score}_error").iloc[0]
        decimals = 3 if score == "nll" else max(0, 3 - int(np.floor(np.log10(means.min()))))
        cells = {
            model: f"{'*' * int(mean == means.min())}{mean:.{decimals}f}"
            f"±{errors[model]:.{decimals}f}"
            for model, mean in means.items()
        }
        lines.append({"table": name, "splits": len(wide), "score": score.upper(), **cells})
    return lines


def _standing(name: str, rows: pd.DataFrame, before: pd.DataFrame | None) -> dict[str, object]:
    line: dict[str, object] = {"table": name}
    for score in ("nll", "crps"):
        wide = _by_model(rows, score)
        if OURS in wide and wide.shape[1] > 1:
            gaps = wide[OURS] - wide[wide.drop(columns=OURS).mean().idxmin()]
            line |= {f"{score} gap": gaps.mean(), f"{score} gap ±": gaps.sem()}
    ours = rows[rows.model == OURS].set_index("split")
    if before is not None:
        earlier = before[before.table == name].set_index("split")
        changes = (ours.nll - earlier.nll).dropna()
        changes = changes.round(9)  # An equal score differs in its last digit after the CSV file.
        line |= {"nll change": changes.mean(), "nll change ±": changes.sem()}
    shown = "reported nll", "rmse", "accuracy", "coverage", "seconds", "true inputs first"
    line |= ours.filter(shown).mean().dropna().to_dict()
    return line | {"runs": len(ours), "warned": int(ours.warned.sum())}


def _counts(ours: pd.DataFrame) -> dict[str, str]:
    def known(column: str) -> pd.Series:
        return ours[column].dropna() if column in ours else pd.Series(dtype=float)

    def count(holds: pd.Series) -> str:
        return f"{holds.sum()} of {len(holds)}"

    counts = {
        "best NLL": count(known("nll gap") <= 0),
        "best CRPS": count(known("crps gap") <= 0),
        f"over {CLEARLY_BEHIND} nats behind a peer": count(known("nll gap") > CLEARLY_BEHIND),
        "coverage from {:.0%} to {:.0%}".format(*GOOD_COVERAGE): count(
            known("coverage").between(*GOOD_COVERAGE)
        ),
        "runs that warned": f"{ours.warned.sum()} of {ours.runs.sum()}",
    }
    if "nll change" in ours:
        errors = known("nll change ±")
        is_worse = ours["nll change"][errors.index] > ERRORS_FOR_WORSE * errors
        counts["worse than before, beyond the error"] = count(is_worse)
    return counts
