"""The suite's one table, as a paper prints it: a row for each problem, a column for each method."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from bdlrun.core.wording import counted
from bdlrun.metrics.resolution import bounds
from bdlrun.reporting.tables.ranking import Contender, Ranking, add_scores, ranking_notes
from bdlrun.reporting.tables.settings import grouped
from bdlrun.reporting.tables.summary import Summary, entries_of
from bdlrun.reporting.tables.summary_table import count_of_warnings
from bdlrun.reporting.tables.table import Cell, Note, Table

# It has no unit, so it can be averaged over problems of classification and regression.
_SCORE = "total_variation"
# Cells have three decimals. A smaller error is shown as this, since 0.000 would claim too much.
_LEAST_ERROR = 0.001

_FAILED = "failed"
_NO_MEAN = "n/a"
_ON_FAILURES = "n/a: a method has no mean, and is not ranked, since some of its runs failed."
_ON_BRACKETS = (
    "Brackets: not ranked, since a run did not arrive at the posterior within the budget, or the "
    "sampler is not valid."
)


@dataclass(frozen=True)
class Suite:
    """What was asked of the suite. Failed runs leave no trace of that among the results."""

    problems: Sequence[str]
    seeds: int


def mean_over_problems(summary: Summary) -> Ranking:
    """Ranks the suite's methods. Each problem counts as a fold, so they are compared on each."""
    means = [
        Contender(
            entries[0].settings,
            [run for entry in entries for run in entry.runs],
            len(entries) < len(summary) or any(entry.has_lost_seeds for entry in entries),
            entries[0].name,
        )
        for entries in grouped(entries_of(summary), lambda entry: entry.name)
    ]
    add_scores(means)
    for method in means:
        score = method.scores[_SCORE]
        # The mean is resolved by the mean error, though one problem's distance may not be.
        error = 0.0 if score.bound is None else score.bound - score.mean
        bound = bounds({_SCORE: score.mean, "reference_error": error}).get(_SCORE)
        # The test takes logarithms, or the hardest problems would drown out the others.
        logarithms = {unit: math.log(value) for unit, value in score.by_unit.items()}
        method.scores[_SCORE] = score._replace(by_unit=logarithms, bound=bound, shared_error=0)
    means.sort(key=lambda m: (m.has_lost_seeds, m.flaw is not None, m.scores[_SCORE].mean))
    return Ranking(f"the mean of {counted(len(summary), 'problem')}", means, [_SCORE])


def suite_table(
    summary: Summary, means: Ranking, suite: Suite, budget: int, failed_methods: Iterable[str] = ()
) -> Table:
    """Orders the methods by their `mean_over_problems`. Those without any run come last."""
    with_runs = {method.method for method in means.contenders}
    without_runs = [method for method in failed_methods if method not in with_runs]
    methods = [*(method.name for method in means.contenders), *without_runs]
    # A few seeds can hardly part two methods on one problem, so only the means get marks.
    problems = [Ranking(problem.title, problem.contenders, []) for problem in summary]

    rows = []
    for name in suite.problems:
        rankings = [problem for problem in problems if problem.runs[0].record["dataset"] == name]
        # A problem on which every method failed still gets its row.
        for problem in rankings or [Ranking(name, [], [])]:
            cells = {entry.name: _cell(problem, entry, suite.seeds) for entry in problem.contenders}
            rows.append([Cell(problem.title), *(cells.get(m, Cell(_FAILED)) for m in methods)])
    mean_cells = {m.name: _score_cell(means, m) for m in means.contenders if not m.has_lost_seeds}
    rows.append([Cell("mean"), *(mean_cells.get(method, Cell(_NO_MEAN)) for method in methods)])

    title = (
        f"Total variation to the posterior, at a budget of {budget:,} passes and with "
        f"{counted(suite.seeds, 'seed')}"
    )
    cell_texts = [cell.text for row in rows for cell in row[1:]]
    notes = list(_notes(problems, means, suite.seeds, cell_texts))
    notes += count_of_warnings([run for problem in problems for run in problem.runs])
    alignment = "l" + "r" * len(methods)
    return Table(
        title, ["problem", *methods], rows, alignment, notes, ends_in_means=True, may_wrap=True
    )


def _cell(problem: Ranking, entry: Contender, seeds: int) -> Cell:
    """The seeds that did not fail were the lucky ones, so their mean is not shown."""
    if entry.has_lost_seeds:
        return Cell(f"{seeds - entry.run_count} of {seeds} {_FAILED}")
    return _score_cell(problem, entry)


def _score_cell(ranking: Ranking, entry: Contender) -> Cell:
    score = entry.scores[_SCORE]
    if score.bound is not None:
        text = f"< {score.bound:.3f}"
    elif (error := score.standard_error) is None:
        text = f"{score.mean:.3f}"
    else:
        text = f"{score.mean:.3f}±{max(error, _LEAST_ERROR) if error else 0:.3f}"
    return ranking.cell(entry, _SCORE, f"({text})" if entry.flaw else text)


def _notes(
    problems: Sequence[Ranking], means: Ranking, seeds: int, cell_texts: Sequence[str]
) -> Iterator[Note]:
    """Explains only the signs that the cells have, in words that need no other file."""
    of_cells = "the mean over seeds ± its standard error" if seeds > 1 else "from a single seed"
    text = (
        f"Lower is better. A pass is one use of all training rows. Each cell is {of_cells}. The "
        f"last row is {means.title}"
    )
    if len(problems) > 1:
        text += (
            " ± its standard error between them. To find the best method, the test takes the ratio "
            "of two methods' distances on each problem, so that hard problems count no more than "
            "easy ones"
        )
    texts = [f"{text}."]
    if any(cell.startswith("(") for cell in cell_texts):
        texts.append(_ON_BRACKETS)
    if _NO_MEAN in cell_texts:
        texts.append(_ON_FAILURES)
    yield from (Note(text, in_print=text) for text in texts)
    has_bounds = any("<" in cell for cell in cell_texts)
    for note in ranking_notes(problems, [means]):
        # The brackets already show which runs did not arrive.
        if note.code != "not_arrived" and (note.code != "bound" or has_bounds):
            yield note
