"""Telling a repeated identifier, such as a patient's, from an ordinary category or count.

New rows bring new identifiers, and the same categories. No count of rows can tell the two apart,
so this goes by a column's name, by how its labels are written, and by how the file is laid out.
"""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from bdlrun.data.own.table.cells import Column, is_date, key, missing_keys
from bdlrun.data.own.table.kinds import name_words
from bdlrun.data.own.table.numbers import is_plain_number
from bdlrun.data.own.table.values import missing_in

_INDIVIDUAL = re.compile(
    r"(?:u?subj(?:ect)?|patient|participant|person|individual|respondent|volunteer|donor|user"
    r"|customer|client|student|pupil|child|employee|worker|player|athlete|speaker|writer|author"
    r"|driver|household|family|firm|animal|mouse|rat|mrn)(?:id|no|nr|num)?"
)
_MAY_COUNT = ("child", "family", "household")
_ID = re.compile(r"[pseu]?id|[gu]uid|identifier")
_NUMBERING = frozenset(("#", "no", "nr", "nbr", "num", "number", "code", "key", "name"))
# With these, `id` and `code` number the labels of a category: admission_type_id.
_CATEGORY = re.compile(
    r"type|kind|class|categor(?:y|ies)|cat|status|state|level|grade|rank|source|method|mode|genre"
    r"|sex|gender|race|education|occupation|colou?r|language|currency|channel|segment|weather"
    r"|treatment|condition|arm|dose|diagnosis|disposition|department|brand|payment|label"
    r"|country|region|province|county|district|city|town|zip|postcode|zipcode|postal"
    r"|age|year|season|quarter|month|week|weekday|day|date|hour|minute|time|period|wave|step|count"
    r"|trend"
)
_SERIAL = re.compile(r"(\D*)\d+|[\da-f-]{16,}")
_WHOLE = re.compile(r"\d+")
_FRACTION = re.compile(r"-?\d*\.\d*[1-9]\d*(?:e[-+]?\d+)?")
# Fewer labels than these are a category, under a name that says individual, id, or nothing.
_FEWEST_INDIVIDUALS, _FEWEST_IDS, _FEWEST_UNNAMED = 4, 10, 15


def group_numbers(column: Column, missing: Sequence[str]) -> np.ndarray:
    """From 0, in the order of the file. A row without a label is a group of its own."""
    absent, numbers = missing_keys(missing_in(column.name, missing), True), dict[str | int, int]()
    keys = {cell: key(cell) for cell in set(column.cells)}
    labels = (row if keys[cell] in absent else keys[cell] for row, cell in enumerate(column.cells))
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels])


def repeated_identifiers(
    candidates: Sequence[Column], columns: Sequence[Column], missing: Sequence[str]
) -> list[Column]:
    """The likeliest first. Of two that are as likely, one that contains the other comes first."""

    @cache
    def numbers(index: int) -> np.ndarray:
        return group_numbers(candidates[index], missing)

    def contained(index: int) -> int:
        peers = (other for other in found if ranks[other] == ranks[index])
        return sum(_is_constant_within(numbers(index), numbers(other)) for other in peers)

    ranks = [_rank(column, columns, missing) for column in candidates]
    found = [index for index, rank in enumerate(ranks) if rank]
    order = sorted(found, key=lambda index: (-ranks[index], -contained(index)))
    return [candidates[index] for index in order]


def _rank(column: Column, columns: Sequence[Column], missing: Sequence[str]) -> int:
    """3 if its name says individual, 2 if it says id, 1 if only its rows say so, and else 0."""
    words = name_words(column.name)
    says_id = any(_ID.fullmatch(word) for word in words[-1:]) or words[:1] == ["id"]
    nouns = [word for word in words if word not in _NUMBERING and not _ID.fullmatch(word)]
    noun = nouns[-1] if nouns else ""
    if _CATEGORY.fullmatch(noun):
        return 0
    cells = dict.fromkeys(column.cells)
    if any(_FRACTION.fullmatch(key(cell)) for cell in cells) or all(map(is_date, cells)):
        return 0
    labels = set(map(key, cells)) - missing_keys(missing_in(column.name, missing), True)
    if len(labels) < _FEWEST_INDIVIDUALS:
        return 0
    groups = group_numbers(column, missing)
    if groups.max() + 1 == len(groups):
        return 0

    def has_traits() -> bool:
        return _has_traits(groups, column, columns)

    # `patient_id` or `patient`, but not `num_patient` or `cost_per_patient`.
    if _INDIVIDUAL.fullmatch(noun) and (says_id or words[-1] in _NUMBERING or len(words) == 1):
        if len(words) > 1 or noun.endswith("id") or len(labels) >= _FEWEST_UNNAMED:
            return 3
        # A few labels under `family` may be its size, and under `subject` Maths and Art.
        are_numbered = any(character.isdigit() for character in "".join(labels))
        return 3 if noun not in _MAY_COUNT and (are_numbered or has_traits()) else 0
    if says_id:
        return 2 if len(labels) >= _FEWEST_IDS or has_traits() else 0
    if len(labels) < _FEWEST_UNNAMED or len(groups) < 2 * (groups.max() + 1):
        return 0
    are_serial, is_in_blocks = _are_serial(labels), bool((np.diff(groups) >= 0).all())
    if all(map(_WHOLE.fullmatch, labels)) and not _NUMBERING.intersection(words[-1:]):
        return int(are_serial and is_in_blocks and has_traits())
    if are_serial:
        return int(is_in_blocks or has_traits())
    # A list of cars is sorted by their makers too, but has nothing measured about each maker.
    measured = [each for each in columns if is_plain_number(each.cells[0])]
    return int((is_in_blocks or words == ["name"]) and _has_traits(groups, column, measured))


def _are_serial(labels: set[str]) -> bool:
    """Numbers that count up with few gaps, one prefix before a number, or hashes."""
    if all(map(_WHOLE.fullmatch, labels)):
        low, high = min(map(int, labels)), max(map(int, labels))
        return low % 100 <= 1 and high - low < 1.25 * len(labels)
    found = [_SERIAL.fullmatch(label) for label in labels]
    return all(found) and len({each[1] for each in found if each}) == 1


def _has_traits(groups: np.ndarray, own: Column, columns: Sequence[Column]) -> bool:
    """Whether another column describes the groups, as age describes patients."""
    first_rows = np.unique(groups, return_index=True)[1][groups].tolist()
    for column in columns:
        cells = column.cells
        if column is not own and all(cells[i] == c for i, c in zip(first_rows, cells, strict=True)):
            # Neither a second name for the groups, nor a value that nearly all of them share.
            counts = np.unique([key(cells[i]) for i in set(first_rows)], return_counts=True)[1]
            is_a_name = counts.max() == 1 and not _FRACTION.fullmatch(key(cells[0]))
            if not is_a_name and counts.max() < 0.9 * counts.sum():
                return True
    return False


def _is_constant_within(values: np.ndarray, groups: np.ndarray) -> bool:
    return bool((values == values[np.unique(groups, return_index=True)[1]][groups]).all())
