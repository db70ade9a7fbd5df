"""Tells a repeated identifier, such as a patient's, from an ordinary category or count.

New rows bring new identifiers, but the same categories. No count of rows can tell the two apart,
so this goes by a column's name, by how its labels are written, and by how the file is laid out.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum

import numpy as np
import pandas as pd

from bdlrun.data.own.table.cells import Cell, factorized, map_cells, missing_keys
from bdlrun.data.own.table.dates import looks_like_date_or_time
from bdlrun.data.own.table.kinds import name_words
from bdlrun.data.own.table.numbers import is_plain_number
from bdlrun.preprocessing.columns import label_key

_INDIVIDUAL = re.compile(
    r"(?:u?subj(?:ect)?|patient|participant|person|individual|respondent|volunteer|donor|user"
    r"|customer|client|student|pupil|child|employee|worker|player|athlete|speaker|writer|author"
    r"|driver|household|family|firm|animal|mouse|rat|mrn)(?:id|no|nr|num)?"
)
# Under one of these names alone, a few numbers are likelier a count of people.
_MAY_COUNT = ("child", "family", "household")
_ID = re.compile(r"[pseu]?id|[gu]uid|identifier")
_NUMBERING = frozenset(("#", "no", "nr", "nbr", "num", "number", "code", "key", "name"))
# After one of these, `id` or `code` numbers the labels of a category: admission_type_id.
_CATEGORY = re.compile(
    r"type|kind|class|categor(?:y|ies)|cat|status|state|level|grade|rank|source|method|mode|genre"
    r"|sex|gender|race|education|occupation|colou?r|language|currency|channel|segment|weather"
    r"|treatment|condition|arm|dose|diagnosis|disposition|department|brand|payment|label"
    r"|country|region|province|county|district|city|town|zip|postcode|zipcode|postal"
    r"|age|year|season|quarter|month|week|weekday|day|date|hour|minute|time|period|wave|step|count"
    r"|trend"
)
# A number after a prefix, or a hash.
_SERIAL = re.compile(r"(\D*)\d+|[\da-f-]{16,}")
_FRACTION = re.compile(r"-?\d*\.\d*[1-9]\d*(?:e[-+]?\d+)?")
# Fewer labels than this are a category, whatever the column's name.
_FEWEST_LABELS = 4
# With this many labels, a name that ends in `id` needs no other sign.
_ENOUGH_IDS = 10
# With this many labels, the rows alone can show an identifier, and a name like `patient` is enough.
_MANY_LABELS = 15


class _Evidence(IntEnum):
    """What shows that a column is an identifier. A greater one is surer."""

    NONE = 0
    ROWS = 1
    NAMED_ID = 2
    NAMED_INDIVIDUAL = 3


def group_numbers(column: pd.Series, missing: Sequence[str]) -> np.ndarray:
    """Numbers the labels from 0 in order of appearance. A row without one is a group of its own."""
    keys = pd.Series(map_cells(label_key, column, object), dtype=object)
    has_no_label = keys.isin(missing_keys(column.name, missing, among_numbers=True))
    return pd.factorize(np.where(has_no_label, np.arange(len(keys)), keys))[0]


def repeated_identifiers(
    candidates: Sequence[pd.Series], columns: Sequence[pd.Series], missing: Sequence[str]
) -> list[pd.Series]:
    """Returns the likeliest first. Of two that are as likely, the one with larger groups leads."""
    found = [
        (evidence, group_numbers(column, missing), column)
        for column in candidates
        if (evidence := _evidence(column, columns, missing))
    ]

    def priority(entry: tuple[_Evidence, np.ndarray, pd.Series]) -> tuple[int, int]:
        evidence, outer, _ = entry
        nested = (_is_constant_within(outer, inner) for peer, inner, _ in found if peer == evidence)
        return evidence, sum(nested)

    return [column for _, _, column in sorted(found, key=priority, reverse=True)]


def _evidence(column: pd.Series, columns: Sequence[pd.Series], missing: Sequence[str]) -> _Evidence:
    words = name_words(column.name)
    nouns = [word for word in words if word not in _NUMBERING and not _ID.fullmatch(word)]
    noun = nouns[-1] if nouns else ""
    # The first cell alone rules out most measurements, and spares going through their rows.
    if _CATEGORY.fullmatch(noun) or _is_fraction(column.iloc[0]):
        return _Evidence.NONE
    _, cells = factorized(column)
    if len(cells) < _FEWEST_LABELS or any(map(_is_fraction, cells)):
        return _Evidence.NONE
    labels = set(map(label_key, cells)) - missing_keys(column.name, missing, among_numbers=True)
    if not _FEWEST_LABELS <= len(labels) < len(column) or all(map(looks_like_date_or_time, cells)):
        return _Evidence.NONE
    groups = group_numbers(column, missing)
    if groups.max() + 1 == len(groups):
        return _Evidence.NONE

    others = [other for other in columns if other is not column]
    is_named_id = bool(words) and (words[0] == "id" or bool(_ID.fullmatch(words[-1])))
    is_named_number = bool(words) and words[-1] in _NUMBERING
    # This takes `patient_id` and `patient`, but not `num_patient` or `cost_per_patient`.
    if _INDIVIDUAL.fullmatch(noun) and (is_named_id or is_named_number or len(words) == 1):
        is_sure = len(words) > 1 or noun.endswith("id") or len(labels) >= _MANY_LABELS
        if not is_sure and noun not in _MAY_COUNT:
            # A few labels under `subject` may be Maths and Art.
            is_sure = any(map(str.isdigit, "".join(labels))) or _has_traits(groups, others)
        return _Evidence.NAMED_INDIVIDUAL if is_sure else _Evidence.NONE
    if is_named_id:
        is_sure = len(labels) >= _ENOUGH_IDS or _has_traits(groups, others)
        return _Evidence.NAMED_ID if is_sure else _Evidence.NONE
    if len(labels) < _MANY_LABELS or len(groups) < 2 * (groups.max() + 1):
        return _Evidence.NONE

    is_in_blocks = bool((np.diff(groups) >= 0).all())
    if all(map(str.isdecimal, labels)) and not is_named_number:
        is_sure = is_in_blocks and _are_serial(labels) and _has_traits(groups, others)
    elif _are_serial(labels):
        is_sure = is_in_blocks or _has_traits(groups, others)
    else:
        # A list of cars is sorted by their makers too, but has nothing measured about each maker.
        measurements = (other for other in others if is_plain_number(other.iloc[0]))
        is_sure = (is_in_blocks or words == ["name"]) and _has_traits(groups, measurements)
    return _Evidence.ROWS if is_sure else _Evidence.NONE


def _are_serial(labels: set[str]) -> bool:
    """Whether the labels count up with few gaps, are numbers after one prefix, or are hashes."""
    if all(map(str.isdecimal, labels)):
        low, high = min(map(int, labels)), max(map(int, labels))
        return low % 100 <= 1 and high - low < 1.25 * len(labels)
    matches = [_SERIAL.fullmatch(label) for label in labels]
    return all(matches) and len({match[1] for match in matches if match}) == 1


def _has_traits(groups: np.ndarray, columns: Iterable[pd.Series]) -> bool:
    """Whether one of the columns describes the groups, as a year of birth describes patients."""
    first_rows = np.unique(groups, return_index=True)[1]
    for column in columns:
        if _is_constant_within(factorized(column)[0], groups):
            keys = map_cells(label_key, column.iloc[first_rows], object)
            commonest = max(Counter(keys).values())
            # A second name for the groups is no trait, nor is a value that nearly all share.
            is_a_name = commonest == 1 and not _is_fraction(column.iloc[0])
            if not is_a_name and commonest < 0.9 * len(first_rows):
                return True
    return False


def _is_constant_within(codes: np.ndarray, groups: np.ndarray) -> bool:
    code_of_group = np.empty(groups.max() + 1, codes.dtype)
    code_of_group[groups] = codes
    return bool((codes == code_of_group[groups]).all())


def _is_fraction(cell: Cell) -> bool:
    return _FRACTION.fullmatch(label_key(cell)) is not None
