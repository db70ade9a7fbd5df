"""Settling what the user left open, by a race of short runs that is judged on held-out rows.

`candidates.py` says which models may run, `folds.py` which rows judge them, and `race.py` runs
them. `choices.py` holds the result, which a run stores.
"""
