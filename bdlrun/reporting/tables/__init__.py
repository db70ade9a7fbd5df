"""Runs side by side.

Runs are grouped into contenders, whose scores come from one long frame (`scores`). A `ranking`
marks the best of them: on one problem (`comparison`), or over a dataset's folds (`summary`). Each
becomes a `table`, which is printed and written in all formats (`showing`).
"""
