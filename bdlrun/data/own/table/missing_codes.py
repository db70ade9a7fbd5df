"""Numbers such as -200 or 9999 that may stand for a missing value."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from bdlrun.core.wording import counted, listed
from bdlrun.data.own.table.cells import as_text, key, quoted
from bdlrun.data.own.table.decisions import UndecidedError, override
from bdlrun.data.own.table.values import Values
from bdlrun.preprocessing.columns import Kind, NumberInput
from bdlrun.settings import TableSettings

# What people choose for a code: a round negative number, nines, one digit again and again, or the
# end of a 16-bit range.
_LIKE_A_CODE = re.compile(
    r"-\d|-\d\d?0+|-?9+[6-9](?:\.\d+)?|-?9\.9+|(?:-|(?=\d{3}))(\d)\1+|-?3276[78]|65535"
)
# Surveys have several codes side by side, for "refused" and "does not know".
_MOST_AT_AN_END = 3
_USUAL_STEPS_TO_A_CODE = 5
# Among other negative numbers, -1 to -8 are ordinary.
_LEAST_LARGE = 9
# Any other number is taken for a code only so many ranges away from so many other values.
_RANGES_TO_ANY_NUMBER, _FEWEST_OTHERS = 10, 10


def ask_about_codes(values: Values, kinds: Sequence[Kind], settings: TableSettings) -> None:
    """Only the user knows whether such a number was measured."""
    if "all" in settings.measured:
        return
    names = [kind.name for kind in kinds if type(kind) is NumberInput]
    measured, found = set(map(key, settings.measured)), defaultdict(list)
    for name in names:
        for code in _far_values(values[name]):
            if key(code) not in measured:
                found[code].append(name)
    if not found:
        return
    causes, missing = [], []
    for code, columns in found.items():
        places = (
            f"{quoted(name)} ({counted(int((values[name] == code).sum()), 'row')})"
            for name in columns
        )
        causes.append(f"{as_text(code)} repeats far from all other values in {listed(places)}.")
        is_also_ordinary = any((values[n] == code).any() for n in names if n not in columns)
        prefixes = [f"{name}:" for name in columns] if is_also_ordinary else [""]
        missing += [prefix + as_text(code) for prefix in prefixes]
    as_missing = override("missing", [*settings.missing, *missing])
    as_measured = override("measured", [*settings.measured, *map(as_text, found)])
    raise UndecidedError(
        f"{' '.join(causes)} Is that a code for a missing value? If so, add {as_missing}. If it is "
        f"a real value, add {as_measured}.",
        ("missing", missing),
    )


def _far_values(column: np.ndarray) -> Iterator[float]:
    """Those that repeat. Zero is never one, since many quantities are often exactly nothing."""
    distinct, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    places = range(len(distinct))
    ends = sorted({*places[:_MOST_AT_AN_END], *places[-_MOST_AT_AN_END:]})
    like_codes = [i for i in ends if _LIKE_A_CODE.fullmatch(as_text(float(distinct[i])))]
    for index in ends:
        value, others = float(distinct[index]), np.delete(distinct, [*like_codes, index])
        if value == 0 or counts[index] < 2 or len(others) < 2:
            continue
        gap, extent = np.abs(others - value).min(), np.ptp(others)
        if index in like_codes:
            # Among quantities that are never negative, -200 is far however large they get.
            is_far = value < 0 <= others[0] or (gap > extent / 2 and abs(value) >= _LEAST_LARGE)
            if is_far and gap >= _USUAL_STEPS_TO_A_CODE * np.median(np.diff(others)):
                yield value
        elif len(others) >= _FEWEST_OTHERS and gap > _RANGES_TO_ANY_NUMBER * extent:
            yield value
