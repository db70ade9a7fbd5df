"""Tells a repeated identifier, such as a patient's, from an ordinary category or quantity.

New rows bring new identifiers, but the same categories. Other columns cluster within both, so no
single sign tells them apart. Each column therefore earns points: for what is measured about its
rows, and for hints in its name and its labels. `scripts/benchmarks/splits.py` scores the result.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from bdlrun.core.randomness import random_subset
from bdlrun.data.own.table.cells import TEXT, arrow_texts, map_cells, missing_keys, quoted
from bdlrun.data.own.table.clustering import Sample, are_serial
from bdlrun.data.own.table.dates import looks_like_date_or_time
from bdlrun.data.own.table.kinds import name_words
from bdlrun.data.own.table.numbers import plain_numbers
from bdlrun.preprocessing.columns import as_text, label_key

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
_SERIAL_CODE = re.compile(r"(\D*)\d+|[\da-f-]{16,}")
_FRACTION = re.compile(r"-?\d*\.\d*[1-9]\d*(?:e[-+]?\d+)?")
# A part of a label is a run of digits or of letters, with the marks before it. This is for RE2.
_PART = r"[^\pL\d]*(?:\d+|\pL+)"
# These take the first one to four parts of a label, or all that follows its first _ or -.
_STEMS = (
    *(rf"^((?:{_PART}){{{parts}}}).*$" for parts in range(1, 5)),
    r"^[^_-]+[_-](.+)$",
)

# A column with this many points is taken for an identifier.
_POINTS_TO_BE_SURE = 4
# With this many points the user is asked, if the target clusters within the labels too.
_POINTS_TO_ASK = 3

# Fewer labels than this are a category, whatever the column's name.
_FEWEST_LABELS = 4
# Fewer labels than this need a name that suggests an identifier.
_FEWEST_UNNAMED_LABELS = 10
# With fewer labels, the rows alone are a reason to ask but not to decide.
_ENOUGH_LABELS = 15
# Few categories have this many labels.
_MANY_LABELS = 100
# A label with a larger fraction of the rows needs a name that suggests an identifier.
_FRACTION_OF_THE_LARGEST_GROUP = 1 / 3
# A column clusters within the labels if its intraclass correlation is at least this.
_CORRELATION_OF_A_CLUSTER = 0.25
# A smaller one is enough in the target, since it flatters the scores directly.
_CORRELATION_OF_A_LEAK = 0.1
# Rows stand in blocks if this fraction of a label's later rows follow another of its rows.
_FRACTION_IN_BLOCKS = 0.95
# Labels are about as common as each other if their effective number is this fraction of all.
_EVENNESS = 0.75
# Counts that arise by chance have a variance of at least their mean. Planned ones have less.
_DISPERSION_OF_A_PLAN = 0.5
# A float cannot tell longer whole numbers apart, so they are compared as text.
_LARGEST_NUMBER = 1e15
# About this many evenly spread cells show how a column's labels are written.
_CELLS_TO_JUDGE = 50
# Clustering is measured in the targets and in at most this many evenly spread other columns.
_MOST_COMPARED_COLUMNS = 50


class _Name(IntEnum):
    """What a column's name suggests. A greater one is likelier an identifier."""

    CATEGORY = auto()
    NOTHING = auto()
    NUMBERING = auto()
    ID = auto()
    INDIVIDUAL = auto()


class _Hint(IntEnum):
    """The points that a column earns by its name, and by the way its labels are written."""

    CATEGORY = -1
    NONE = 0
    # Labels that count up, or that have digits, may still be a count or a category.
    WEAK = 1
    # Labels such as K-17, or a name such as `ticket_no`.
    STRONG = 2
    # A name such as `patient_id`. Keeping rows together does no harm if they are unrelated.
    DECISIVE = _POINTS_TO_BE_SURE


@dataclass(frozen=True)
class _Evidence:
    """What speaks for the view that a set of labels identifies the units of a study."""

    hint: _Hint
    has_many_labels: bool
    is_in_blocks: bool
    # Whether the labels have about the same number of rows.
    is_even: bool
    # The number of columns that describe the labels, as a year of birth describes patients.
    traits: int
    has_constant_column: bool
    inputs_cluster: bool
    target_clusters: bool

    def points(self, is_in_time: bool) -> int:
        layout = 2 if self.is_even else int(self.is_in_blocks)
        if is_in_time:
            # A split by time is sound as well, so only the plainest signs count against it.
            constants = min(self.traits, 1) + self.has_constant_column
            return self.hint + constants + layout * self.is_in_blocks
        likeness = min(self.traits, 2) + self.rows_are_alike
        return self.hint + likeness + layout + self.has_many_labels

    @property
    def rows_are_alike(self) -> bool:
        # Every useful category explains the target, so that counts only in the layout of a study.
        is_study = self.is_in_blocks and self.is_even
        return (
            self.has_constant_column or self.inputs_cluster or (is_study and self.target_clusters)
        )

    @property
    def is_direct(self) -> bool:
        """Whether the points rest on more than the layout, which a grid of settings has too."""
        is_hinted = self.hint >= _Hint.STRONG
        return (
            self.hint == _Hint.DECISIVE
            or self.has_constant_column
            or is_hinted + self.is_in_blocks + self.rows_are_alike >= 2
        )


@dataclass(frozen=True, eq=False)
class Labels:
    """The cells of a column, or their stems, as a way to put its rows into groups."""

    column: pd.Series
    missing: Sequence[str]
    # A pattern whose first group is a cell's stem, as 309 is that of 309_1.
    stem: str | None = None

    def of(self, column: pd.Series) -> pd.Series:
        """Returns the label of each cell, also for this column in another file."""
        if self.stem is None:
            return column
        texts = arrow_texts(column if column.dtype == TEXT else column.map(as_text).astype(TEXT))
        stems = pc.replace_substring_regex(texts, self.stem, r"\1")
        return pd.Series(pd.array(stems, TEXT), column.index, name=column.name)

    @cached_property
    def cells(self) -> pd.Series:
        return self.of(self.column)

    @property
    def description(self) -> str:
        if self.stem is None:
            return quoted(self.column.name)
        row = int(np.argmax(self.codes >= 0))
        example = f"{quoted(self.cells.iloc[row])} in {quoted(self.column.iloc[row])}"
        name = quoted(self.column.name) if self.column.name else "the row names"
        return f"the stem of {name} ({example})"

    @property
    def codes(self) -> np.ndarray:
        """Numbers the labels by size if they are numbers, or else by appearance. -1 is missing."""
        return self._encoding[0]

    @property
    def numbers(self) -> np.ndarray | None:
        """The distinct labels in rising order, if all of them are numbers."""
        return self._encoding[1]

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes[self.codes >= 0])

    @property
    def repeat(self) -> bool:
        return bool((self.sizes > 1).any())

    @cached_property
    def examples(self) -> list[str]:
        return [label_key(cell) for cell in _some_cells(self.cells[self.codes >= 0]).tolist()]

    @cached_property
    def _encoding(self) -> tuple[np.ndarray, np.ndarray | None]:
        # This avoids `label_key`, which takes seconds for a million labels.
        codes, distinct = pd.factorize(self.cells, use_na_sentinel=False)
        cells = pd.Series(distinct)
        texts = (cells if cells.dtype == TEXT else cells.map(as_text).astype(TEXT)).str.lower()
        absent = missing_keys(self.column.name, self.missing, among_numbers=True)
        is_present = ~texts.isin(absent).to_numpy(bool)
        numbers = plain_numbers(cells)
        if (np.abs(numbers[is_present]) < _LARGEST_NUMBER).all():
            merged, numbers = pd.factorize(np.where(is_present, numbers, np.nan), sort=True)
            return merged[codes], numbers
        return pd.factorize(texts.where(is_present))[0][codes], None


def group_numbers(column: pd.Series, missing: Sequence[str]) -> np.ndarray:
    """Numbers the labels from 0 in order of appearance. A row without one is a group of its own."""
    keys = pd.Series(map_cells(label_key, column, object), dtype=object)
    has_no_label = keys.isin(missing_keys(column.name, missing, among_numbers=True))
    return pd.factorize(np.where(has_no_label, np.arange(len(keys)), keys))[0]


def is_named_like_identifier(name: str) -> bool:
    return _read_name(name) >= _Name.NUMBERING


class IdentifierSearch:
    """Judges the columns of one table by its targets and its other columns."""

    def __init__(
        self, targets: list[pd.Series], others: list[pd.Series], missing: Sequence[str]
    ) -> None:
        self._columns = [*targets, *others[:: len(others) // _MOST_COMPARED_COLUMNS + 1]]
        self._is_target = np.arange(len(self._columns)) < len(targets)
        self._missing = missing

    @cached_property
    def _sample(self) -> Sample:
        return Sample(self._columns)

    def find(self, columns: list[pd.Series], is_in_time: bool) -> tuple[list[Labels], list[Labels]]:
        """Returns the identifiers, and the labels that may be one, each with the likeliest first.

        `is_in_time` says that the rows are ordered by time, which offers another sound split.
        """
        identifiers, doubtful = {}, {}
        for column in columns:
            for labels in _possible_labels(column, self._missing):
                if evidence := self._evidence(labels):
                    points = evidence.points(is_in_time)
                    if points >= _POINTS_TO_BE_SURE and _needs_no_question(labels, evidence):
                        identifiers[labels] = points
                    elif _is_worth_a_question(labels, evidence, points):
                        doubtful[labels] = points
        return _ranked(identifiers), _ranked(doubtful)

    def labels_of(self, column: pd.Series) -> Labels:
        """Returns the groups of a column that the user names: its cells, or else their stems."""
        if (whole := Labels(column, self._missing)).repeat:
            return whole
        identifiers, doubtful = self.find([column], is_in_time=False)
        return next(iter([*identifiers, *doubtful]), whole)

    def _evidence(self, labels: Labels) -> _Evidence | None:
        """Returns None for labels that cannot be an identifier."""
        if not (_is_named(labels) or _has_sizes_of_groups(labels.sizes)):
            return None
        hint, (is_in_blocks, is_even) = _hint(labels), _layout(labels)
        # Most numbers are quantities, and they need some sign before they are worth measuring.
        has_sign = hint > _Hint.NONE or is_in_blocks or (is_even and hint != _Hint.CATEGORY)
        if labels.numbers is not None and not has_sign:
            return None

        correlations, is_constant, is_alias = self._sample.clustering(labels.codes)
        if (is_alias & self._is_target & self._sample.may_be_classes).any():
            # These labels are the classes, and every class must be among the training rows.
            return None
        is_telling = ~is_alias & [column.name != labels.column.name for column in self._columns]
        if hint == _Hint.NONE and labels.numbers is None:
            # Words go with words in any hierarchy of categories, as a species has its genus.
            is_telling &= self._sample.is_number | self._is_target
        clusters = is_telling & (correlations >= _CORRELATION_OF_A_CLUSTER)
        # A study may number its patients by their treatment, which makes neighbours alike too.
        may_be_treatment = is_telling & ~self._sample.is_fractional & (is_in_blocks and is_even)
        return _Evidence(
            hint,
            has_many_labels=len(labels.sizes) >= _MANY_LABELS,
            is_in_blocks=is_in_blocks,
            is_even=is_even,
            traits=int((is_constant & clusters).sum()),
            has_constant_column=bool((is_constant & (clusters | may_be_treatment)).any()),
            inputs_cluster=bool(clusters[~self._is_target].any()),
            target_clusters=bool((correlations[self._is_target] >= _CORRELATION_OF_A_LEAK).any()),
        )


def _has_sizes_of_groups(sizes: np.ndarray) -> bool:
    """A few repeats are likelier a coincidence, and one very common value is likelier a zero."""
    if len(sizes) < _FEWEST_UNNAMED_LABELS:
        return False
    return bool(sizes.mean() >= 2 and sizes.max() <= _FRACTION_OF_THE_LARGEST_GROUP * sizes.sum())


def _needs_no_question(labels: Labels, evidence: _Evidence) -> bool:
    """The column of the groups is no input, so a quantity or a category is not taken unasked."""
    may_be_quantity = labels.numbers is not None and evidence.hint == _Hint.NONE
    if may_be_quantity or evidence.hint == _Hint.CATEGORY:
        return False
    # Any code has parts, so a stem counts only if its rows are alike.
    if labels.stem is not None and not evidence.rows_are_alike:
        return False
    return evidence.is_direct and (_is_named(labels) or len(labels.sizes) >= _ENOUGH_LABELS)


def _is_worth_a_question(labels: Labels, evidence: _Evidence, points: int) -> bool:
    """Whether the labels may be an identifier, and the answer would change the scores."""
    if labels.stem is not None and not labels.column.is_unique:
        # dataset.group would name the whole labels, so it could not answer the question.
        return False
    if evidence.target_clusters:
        return points >= _POINTS_TO_ASK
    # A stronger input, such as the time since a dose, can hide that the target clusters.
    is_likely = points >= _POINTS_TO_BE_SURE and evidence.hint != _Hint.CATEGORY
    return is_likely and evidence.rows_are_alike


def _possible_labels(column: pd.Series, missing: Sequence[str]) -> Iterator[Labels]:
    """Gives the column's cells and their stems, as far as they repeat and are no measurements."""
    whole, sample = Labels(column, missing), _some_cells(column)
    absent = missing_keys(column.name, missing, among_numbers=True)
    examples = [key for cell in sample.tolist() if (key := label_key(cell)) not in absent]
    has_fractions = any(map(_FRACTION.fullmatch, examples))
    are_dates = 2 * sum(map(looks_like_date_or_time, examples)) > len(examples)
    if are_dates or (has_fractions and not _is_named(whole)):
        return
    are_whole = whole.numbers is None or not (whole.numbers % 1).any()
    if are_whole and whole.repeat and len(whole.sizes) >= _FEWEST_LABELS:
        yield whole

    are_codes = all(re.search(r"\d", key) and key.count(" ") <= 1 for key in examples)
    if not (are_codes or _is_named(whole)) or (are_whole and whole.numbers is not None):
        return
    # The sample spares cutting all cells by a pattern that leaves them whole, or all the same.
    tried = [sample.tolist()]
    for pattern in _STEMS if len(whole.sizes) >= 2 * _FEWEST_UNNAMED_LABELS else ():
        stems = Labels(column, missing, pattern)
        if (cut := stems.of(sample).tolist()) not in tried and len(set(cut)) > 1:
            tried.append(cut)
            if len(stems.sizes) < len(whole.sizes):
                yield stems


def _some_cells(column: pd.Series) -> pd.Series:
    return column.iloc[random_subset(len(column), _CELLS_TO_JUDGE)]


def _is_named(labels: Labels) -> bool:
    """Whether the column's name says that these very labels are an identifier."""
    return labels.stem is None and _read_name(labels.column.name) >= _Name.ID


def _read_name(name: str) -> _Name:
    words = name_words(name)
    nouns = [word for word in words if word not in _NUMBERING and not _ID.fullmatch(word)]
    noun = nouns[-1] if nouns else ""
    if _CATEGORY.fullmatch(noun):
        return _Name.CATEGORY
    is_id = bool(words) and (words[0] == "id" or bool(_ID.fullmatch(words[-1])))
    is_numbering = bool(words) and words[-1] in _NUMBERING
    # This takes `patient_id` and `patient`, but not `num_patient` or `cost_per_patient`.
    if _INDIVIDUAL.fullmatch(noun) and (is_id or is_numbering or len(words) == 1):
        return _Name.INDIVIDUAL
    return _Name.ID if is_id else _Name.NUMBERING if is_numbering else _Name.NOTHING


def _hint(labels: Labels) -> _Hint:
    name = _read_name(labels.column.name)
    if name == _Name.CATEGORY:
        return _Hint.CATEGORY
    have_digits = all(re.fullmatch(r"\S*\d\S*", label) for label in labels.examples)
    if labels.stem is not None:
        return _Hint.STRONG if have_digits else _Hint.WEAK if name >= _Name.ID else _Hint.NONE
    if name >= _Name.NUMBERING:
        return _Hint.DECISIVE if _is_name_enough(labels, name) else _Hint.STRONG
    if labels.numbers is not None:
        return _Hint.WEAK if are_serial(labels.numbers) else _Hint.NONE
    matches = [_SERIAL_CODE.fullmatch(label) for label in labels.examples]
    if all(matches) and len({match[1] for match in matches if match}) == 1:
        return _Hint.STRONG
    return _Hint.WEAK if have_digits else _Hint.NONE


def _is_name_enough(labels: Labels, name: _Name) -> bool:
    if name != _Name.INDIVIDUAL:
        return name == _Name.ID and len(labels.sizes) >= _FEWEST_UNNAMED_LABELS
    noun, *more_words = name_words(labels.column.name)
    if more_words or noun.endswith("id") or len(labels.sizes) >= _ENOUGH_LABELS:
        return True
    # A few words under `subject` may be Maths and Art.
    return noun not in _MAY_COUNT and any(map(str.isdigit, "".join(labels.examples)))


def _layout(labels: Labels) -> tuple[bool, bool]:
    """Returns whether the labels' rows stand in blocks, and whether their counts are even.

    A study takes about as many rows from each patient, and lists them together. The labels of a
    category turn up by chance, and some are far more common than others.
    """
    codes, sizes = labels.codes[labels.codes >= 0], labels.sizes.astype(float)
    if len(sizes) < _FEWEST_UNNAMED_LABELS:
        return False, False
    is_in_blocks = (np.diff(codes) == 0).sum() >= _FRACTION_IN_BLOCKS * (len(codes) - len(sizes))
    if is_in_blocks or len(sizes) >= _MANY_LABELS:
        return bool(is_in_blocks), bool(sizes.mean() ** 2 >= _EVENNESS * (sizes**2).mean())
    # A few equally likely categories have about even counts too, but not as even as a plan's.
    return False, bool(sizes.var() < _DISPERSION_OF_A_PLAN * (sizes.mean() - 1))


def _ranked(points: dict[Labels, int]) -> list[Labels]:
    """Puts the best name first. Among equals, labels that hold the others whole come first."""
    names = {labels: max(_read_name(labels.column.name), _Name.NUMBERING) for labels in points}

    def priority(outer: Labels) -> tuple[int, int, int]:
        peers = (inner for inner in points if names[inner] == names[outer])
        nested = sum(_holds_whole(outer.codes, inner.codes) for inner in peers)
        return names[outer], nested, points[outer] if names[outer] < _Name.ID else 0

    return sorted(points, key=priority, reverse=True)


def _holds_whole(outer: np.ndarray, inner: np.ndarray) -> bool:
    """Whether the rows of each inner label share one outer label."""
    outer, inner = outer[inner >= 0], inner[inner >= 0]
    outer_of_inner = np.empty(inner.max() + 1, outer.dtype)
    outer_of_inner[inner] = outer
    return bool((outer == outer_of_inner[inner]).all())
