"""How large a table to train on may be. It is held in memory, unlike one to predict for."""

from pathlib import Path

from bdlrun.data.own.table.cells import Column
from bdlrun.data.own.table.formats import unpacked_bytes
from bdlrun.data.own.table.table import Table
from bdlrun.errors import UsageError

MOST_BYTES = 100_000_000
MOST_CELLS = 10_000_000
MOST_FEATURES = 5_000
MOST_ENCODED_VALUES = 100_000_000

_REMEDY = "Keep fewer rows or columns, or encode it yourself and use dataset=arrays."


def check_file_size(path: Path, most: int, remedy: str = _REMEDY) -> None:
    size = unpacked_bytes(path)
    is_packed = size != path.stat().st_size
    if size > most:
        raise UsageError(
            f"{path} takes {size / 1e6:,.0f} MB{' unpacked' if is_packed else ''}, and the limit "
            f"for a table is {most / 1e6:,.0f} MB. {remedy}"
        )


def whole_columns(table: Table) -> list[Column]:
    most_rows = MOST_CELLS // len(table.names)
    columns = next(table.blocks(most_rows + 1))
    if len(columns[0].cells) > most_rows:
        raise UsageError(f"{table.source} has more than {MOST_CELLS:,} cells, the limit. {_REMEDY}")
    return columns


def check_encoded_size(rows: int, features: int) -> None:
    if features > MOST_FEATURES or rows * features > MOST_ENCODED_VALUES:
        raise UsageError(
            f"Encoded, the table has {rows:,} rows of {features:,} inputs. The limits are "
            f"{MOST_FEATURES:,} inputs and {MOST_ENCODED_VALUES:,} values. {_REMEDY}"
        )
