"""Reading a comparison's marks and notes."""

from bdlrun.reporting.tables.comparison_table import comparison_table


def best_rows(comparison):
    """The positions of the rows that are marked as the best, for each score that has any."""
    return {
        metric: [comparison.contenders.index(row) for row in lead.contenders]
        for metric, lead in comparison.leads.items()
        if lead.mark == "best"
    }


def notes_under(comparison):
    return [note.text for note in comparison_table(comparison).notes if not note.is_warning]


def warnings_under(comparison):
    return [note.text for note in comparison_table(comparison).notes if note.is_warning]
