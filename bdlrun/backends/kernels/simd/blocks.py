"""Operations on small blocks of a matrix, which stay in the CPU's registers throughout.

Both move values between lanes, so they are written on vectors of one register's width.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bdlrun.backends.kernels.simd.lanes import LANES

# The floats in one register.
_WIDTH = 16 if LANES == 64 else 8
# A block of dot products has this shape, at which its sums and their factors fit the registers.
PRODUCT_COLUMNS = 4
PRODUCT_ROWS = 4 if _WIDTH == 16 else 3
# A transposed block has this many rows and columns. So many floats fill a cache line.
SQUARE = 16

_INT = ir.IntType(32)
_INDEX = cgutils.intp_t


def _pick(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    """A vector of the values at these places of the two vectors, laid end to end."""
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(places))(places))


def _at_most(builder: Any, index: Any, limit: Any) -> Any:
    return builder.select(builder.icmp_signed("<", index, limit), index, limit)


class _Array:
    """Emits the accesses to a contiguous array of one or two dimensions."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self.data = builder, array.data
        self.shape = cgutils.unpack_tuple(builder, array.shape)

    def clamped(self, first: Any, count: int) -> list[Any]:
        """So many indices from `first` on. Those beyond the array's end repeat its last one."""
        builder = self._builder
        last = builder.sub(self.shape[0], _INDEX(1))
        return [_at_most(builder, builder.add(first, _INDEX(k)), last) for k in range(count)]

    def vector_at(self, row: Any, column: Any, length: int) -> Any:
        builder = self._builder
        start = builder.gep(self.data, [builder.add(builder.mul(row, self.shape[1]), column)])
        return builder.bitcast(start, ir.VectorType(self.data.type.pointee, length).as_pointer())


def _are_contiguous(*arrays: Any) -> bool:
    return all(isinstance(array, types.Array) and array.layout == "C" for array in arrays)


def _totals(builder: Any, vectors: list[Any]) -> Any:
    """One vector whose lane k is the sum of the lanes of `vectors[k]`."""

    def neighbours_added(first: Any, second: Any, lanes: int) -> Any:
        even, odd = (list(range(start, 2 * lanes, 2)) for start in (0, 1))
        return builder.fadd(_pick(builder, first, second, even), _pick(builder, first, second, odd))

    count = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [neighbours_added(*pair, _WIDTH) for pair in pairs]
    [sums] = vectors
    while sums.type.count > count:
        sums = neighbours_added(sums, sums, sums.type.count // 2)
    return sums


def _add_first(builder: Any, start: Any, values: Any, count: Any) -> None:
    """Adds at most `count` of the values to the floats from `start` on, and touches no others."""
    is_whole = builder.icmp_signed(">=", count, _INDEX(values.type.count))
    # A masked store would need no branch, but it is slow on AMD's processors.
    with builder.if_else(is_whole, likely=True) as (whole, partial):
        with whole:
            address = builder.bitcast(start, values.type.as_pointer())
            builder.store(builder.fadd(builder.load(address, align=4), values), address, align=4)
        with partial, cgutils.for_range(builder, count) as loop:
            address = builder.gep(start, [loop.index])
            value = builder.extract_element(values, loop.index)
            builder.store(builder.fadd(builder.load(address), value), address)


@intrinsic
def add_dot_products(_: Any, left: Any, right: Any, length: Any, corner: Any, out: Any) -> Any:
    """Adds one block of `left[:, :length] @ right[:, :length].T` to that matrix, flat in `out`.

    The block begins at the row and the column in `corner`, and may reach over the matrix's edges.
    `length` is rounded up to whole registers, so the products beyond it must be 0.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lefts, rights, result = (
            _Array(context, builder, signature.args[k], values[k]) for k in (0, 1, 4)
        )
        top, first_column = cgutils.unpack_tuple(builder, values[3])
        rows = lefts.clamped(top, PRODUCT_ROWS)
        columns = rights.clamped(first_column, PRODUCT_COLUMNS)
        zeros = ir.VectorType(ir.FloatType(), _WIDTH)(None)
        sums = [[cgutils.alloca_once_value(builder, zeros) for _ in columns] for _ in rows]
        with cgutils.for_range_slice(builder, _INDEX(0), values[2], _INDEX(_WIDTH)) as (at, _):
            xs = [builder.load(lefts.vector_at(row, at, _WIDTH), align=4) for row in rows]
            # Each column is loaded just before its products, or the registers would not suffice.
            for i, column in enumerate(columns):
                y = builder.load(rights.vector_at(column, at, _WIDTH), align=4)
                for x, places in zip(xs, sums, strict=True):
                    product = builder.fmul(x, y, flags=("contract",))
                    added = builder.fadd(builder.load(places[i]), product, flags=("contract",))
                    builder.store(added, places[i])
        width = rights.shape[0]
        for k, places in enumerate(sums):
            row = builder.add(top, _INDEX(k))
            with builder.if_then(builder.icmp_signed("<", row, lefts.shape[0]), likely=True):
                totals = _totals(builder, [builder.load(place) for place in places])
                offset = builder.add(builder.mul(row, width), first_column)
                start = builder.gep(result.data, [offset])
                _add_first(builder, start, totals, builder.sub(width, first_column))
        return context.get_dummy_value()

    signature = types.none(left, right, types.intp, types.UniTuple(types.intp, 2), out)
    return (signature, generate) if _are_contiguous(left, right, out) else None


@intrinsic
def transpose_square(_: Any, table: Any, rows: Any, first: Any, column: Any, out: Any) -> Any:
    """`out[columns, places] = table[rows[places], columns].T`, unchecked.

    These are the `SQUARE` places from `first` on, and as many columns from `column` on. Places
    beyond the end of `rows` get its last row.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, chosen, result = (
            _Array(context, builder, signature.args[k], values[k]) for k in (0, 1, 4)
        )
        first, column = values[2:4]
        numbers = [
            builder.load(builder.gep(chosen.data, [k])) for k in chosen.clamped(first, SQUARE)
        ]
        vectors = [builder.load(source.vector_at(row, column, SQUARE), align=1) for row in numbers]
        # Interleaving the upper half of the rows with the lower one, four times over, transposes.
        half = SQUARE // 2
        low = [k // 2 + SQUARE * (k % 2) for k in range(SQUARE)]
        high = [place + half for place in low]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [_pick(builder, *pair, places) for pair in pairs for places in (low, high)]
        for k, vector in enumerate(vectors):
            address = result.vector_at(builder.add(column, _INDEX(k)), first, SQUARE)
            builder.store(vector, address, align=1)
        return context.get_dummy_value()

    is_known = _are_contiguous(table, rows, out) and rows.dtype == types.intp
    signature = types.none(table, rows, types.intp, types.intp, out)
    return (signature, generate) if is_known and table.dtype == out.dtype else None
