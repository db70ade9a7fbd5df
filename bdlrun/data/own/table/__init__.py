"""Reads a user's own table, from a file as people save it to a data frame of parsed values.

`table.open_table` gives the cells, `kinds` says what each column holds, and `values` parses it.
`source.read` does all this for `dataset=table`.
"""
