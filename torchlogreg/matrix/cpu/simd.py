"""A SIMD register as a numba type, and the register-blocked products of a tile.

numba's vectorizer fails on exponentials and on short rows. With `Lanes`, one source compiles to
full-width float32 and float64 code on any CPU, since LLVM selects the instructions. Operators work
per lane, scalars are broadcast, and a comparison gives 1 or 0.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

from torchlogreg.matrix.cpu.compiler import intrinsic

_CONFIGURED_FEATURES = getattr(config, "CPU_FEATURES", None)
_FEATURES = (
    get_host_cpu_features() if _CONFIGURED_FEATURES is None else _CONFIGURED_FEATURES
).split(",")
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
REGISTERS = 32 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 16

INT32 = ir.IntType(32)
ROW_STEP = 4
_OUTPUT_STEPS = (4, 2, 1) if REGISTERS == 32 else (2, 1)
_INDEX = cgutils.intp_t


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.count = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Lanes({dtype})")


def get_vector_type(dtype: Any, count: int | None = None) -> ir.VectorType:
    element = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
    return ir.VectorType(element, count or Lanes(dtype).count)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, get_vector_type(lanes.dtype))


def build_constant(vector: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(vector, [value] * vector.count)


def shuffle(builder: Any, first: Any, second: Any, indexes: Any) -> Any:
    indexes = list(indexes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indexes))(indexes))


def splat(builder: Any, scalar: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, count)(None), scalar, INT32(0))
    return shuffle(builder, first, first, [0] * count)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def convert(builder: Any, value: Any, vector: ir.VectorType) -> Any:
    if value.type == vector:
        return value
    widen = isinstance(vector.element, ir.DoubleType)
    return (builder.fpext if widen else builder.fptrunc)(value, vector)


class ArrayAccessor:
    """Emits loads and stores for a 2-D array. Vector accesses require contiguous rows."""

    def __init__(self, context: Any, builder: Any, numba_type: Any, value: Any) -> None:
        self.builder, self.dtype, self.layout = builder, numba_type.dtype, numba_type.layout
        array = context.make_array(numba_type)(context, builder, value)
        self.context, self.data = context, array.data
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)

    def get_address(self, row: Any, column: Any) -> Any:
        return cgutils.get_item_pointer2(
            self.context, self.builder, self.data, self.shape, self.strides, self.layout,
            [row, column],
        )  # fmt: skip

    def load_scalar(self, row: Any, column: Any) -> Any:
        return self.builder.load(self.get_address(row, column))

    def load(self, row: Any, column: Any, count: int | None = None) -> Any:
        vector = get_vector_type(self.dtype, count)
        pointer = self.builder.bitcast(self.get_address(row, column), vector.as_pointer())
        return self.builder.load(pointer, align=1)

    def store(self, row: Any, column: Any, value: Any) -> None:
        value = convert(self.builder, value, get_vector_type(self.dtype, value.type.count))
        pointer = self.builder.bitcast(self.get_address(row, column), value.type.as_pointer())
        self.builder.store(value, pointer, align=1)


def _broadcast(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    lanes = signature.return_type
    return [
        value
        if isinstance(numba_type, Lanes)
        else splat(builder, context.cast(builder, value, numba_type, lanes.dtype), lanes.count)
        for numba_type, value in zip(signature.args, values, strict=True)
    ]


def _define_operators(operations: tuple[Any, ...], emit: Callable[[Any, Any, Any], Any]) -> None:
    def get_result_type(a: Any, b: Any) -> Any:
        return a if isinstance(a, Lanes) else b if isinstance(b, Lanes) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_broadcast(context, builder, signature, values))

    for operation in operations:
        type_callable(operation)(lambda context: get_result_type)
        for operands in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
            lower_builtin(operation, *operands)(lower)


def _build_comparison(symbol: str) -> Callable[[Any, Any, Any], Any]:
    return lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(symbol, a, b), a.type)


_define_operators((operator.add, operator.iadd), lambda ir, a, b: ir.fadd(a, b, flags=["contract"]))
_define_operators((operator.sub, operator.isub), lambda ir, a, b: ir.fsub(a, b, flags=["contract"]))
_define_operators((operator.mul, operator.imul), lambda ir, a, b: ir.fmul(a, b, flags=["contract"]))
_define_operators((operator.truediv,), lambda ir, a, b: ir.fdiv(a, b))
_define_operators((operator.gt,), _build_comparison(">"))
_define_operators((operator.eq,), _build_comparison("=="))


@intrinsic
def count_lanes(typing: Any, array: Any) -> Any:
    count = Lanes(array.dtype).count
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def fill(typing: Any, like: Any, value: Any) -> Any:
    """Return `value` in every lane, in the dtype of the array `like`."""
    lanes = Lanes(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return splat(builder, context.cast(builder, values[1], value, lanes.dtype), lanes.count)

    return lanes(like, value), emit


@intrinsic
def load(typing: Any, array: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return ArrayAccessor(context, builder, array, values[0]).load(*values[1:])

    return Lanes(array.dtype)(array, types.intp, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, row: Any, column: Any, lanes: Any) -> Any:
    """Write all lanes starting at `array[row, column]`, in the array's dtype."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        ArrayAccessor(context, builder, array, values[0]).store(*values[1:])

    return types.void(array, types.intp, types.intp, lanes), emit


@intrinsic
def load_like(typing: Any, like: Any, array: Any, row: Any, column: Any) -> Any:
    """Do `load`, and convert the result to the dtype of the array `like`."""
    lanes = Lanes(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loaded = ArrayAccessor(context, builder, array, values[1]).load(
            values[2], values[3], lanes.count
        )
        return convert(builder, loaded, get_vector_type(lanes.dtype))

    return lanes(like, array, types.intp, types.intp), emit


@intrinsic
def prefetch(typing: Any, array: Any, position: Any) -> Any:
    """Prefetch element `position` of a contiguous array. It may be out of bounds."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        descriptor = context.make_array(array)(context, builder, values[0])
        address = builder.gep(descriptor.data, [values[1]])
        numba_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, numba_type, "llvm.prefetch.p0")
        read, locality, data = INT32(0), INT32(2), INT32(1)
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), read, locality, data])

    return types.void(array, types.intp), emit


@intrinsic
def where(typing: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        flags, *choices = _broadcast(context, builder, signature, values)
        return builder.select(
            builder.fcmp_ordered("!=", flags, build_constant(flags.type, 0)), *choices
        )

    return condition(condition, if_true, if_false), emit


def sum_vectors(builder: Any, vectors: list[Any]) -> Any:
    """Return one vector with the lane sum of each of `vectors`, whose count is a power of 2."""
    count = len(vectors)

    def add_pairs(a: Any, b: Any, width: int) -> Any:
        even, odd = (shuffle(builder, a, b, range(first, width, 2)) for first in (0, 1))
        return builder.fadd(even, odd)

    while len(vectors) > 1:
        width = 2 * vectors[0].type.count
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        if len(vectors) * width == 2 * count:  # Every lane is a finished sum already.
            vectors = [shuffle(builder, a, b, range(width)) for a, b in pairs]
        else:
            vectors = [add_pairs(a, b, width) for a, b in pairs]
    sums = vectors[0]
    while sums.type.count > count:
        sums = add_pairs(sums, sums, sums.type.count)
    return sums


@intrinsic
def sum_lanes(typing: Any, lanes: Any) -> Any:
    """Return the sum of the lanes, in float64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        doubles = convert(builder, values[0], get_vector_type(types.float64, lanes.count))
        return builder.extract_element(sum_vectors(builder, [doubles]), INT32(0))

    return types.float64(lanes), emit


def _emit_polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    value = build_constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = multiply_add(builder, value, x, build_constant(x.type, coefficient))
    return value


def _get_float_format(lanes: Lanes) -> tuple[int, ir.VectorType, ir.VectorType]:
    """Return the mantissa's bit count, the vector type, and the integer type of the same width."""
    integers = ir.VectorType(ir.IntType(lanes.dtype.bitwidth), lanes.count)
    return int(np.finfo(str(lanes.dtype)).nmant), get_vector_type(lanes.dtype), integers


@intrinsic
def exp(typing: Any, lanes: Any) -> Any:
    """Return exp(x) for x <= 0. Results near underflow become 0, since subnormals are slow."""
    mantissa, floats, integers = _get_float_format(lanes)
    degree, floor = (7, -60.0) if mantissa == 23 else (13, -600.0)

    def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
        # x = n·ln 2 + r. Adding `rounder` leaves the integer n in the low bits.
        x, rounder = values[0], build_constant(floats, 1.5 * 2**mantissa)
        rounded = multiply_add(b, x, build_constant(floats, 1 / math.log(2)), rounder)
        # numba lets an operation without flags be reordered, which would undo the rounding.
        n, r = b.fsub(rounded, rounder, flags=["contract"]), x
        for ln2_term in 355 / 512, -2.1219444005469057e-4:
            r = multiply_add(b, n, build_constant(floats, -ln2_term), r)
        series = _emit_polynomial(b, r, [1 / math.factorial(i) for i in range(degree + 1)])
        exponent = b.shl(b.bitcast(rounded, integers), build_constant(integers, mantissa))
        power = b.bitcast(b.add(exponent, b.bitcast(build_constant(floats, 1), integers)), floats)
        underflows = b.fcmp_ordered("<", x, build_constant(floats, floor))
        return b.select(underflows, build_constant(floats, 0), b.fmul(series, power))

    return lanes(lanes), emit


@intrinsic
def log1p(typing: Any, lanes: Any) -> Any:
    """Return log(1 + x) for x >= 0."""
    mantissa, floats, integers = _get_float_format(lanes)
    terms = 5 if mantissa == 23 else 11

    def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
        # 1 + x = 2ⁿ(1 + f) with 1 + f within √2 of 1, and ln(1 + f) = 2 atanh(f / (2 + f)).
        x, one, shift = values[0], build_constant(floats, 1), build_constant(integers, mantissa)
        bits = b.bitcast(b.fadd(x, one), integers)
        n = b.ashr(b.sub(bits, b.bitcast(build_constant(floats, math.sqrt(0.5)), integers)), shift)
        f = b.fsub(b.bitcast(b.sub(bits, b.shl(n, shift)), floats), one)
        f = b.select(b.fcmp_ordered(">", x, build_constant(floats, 0.41)), f, x)
        s = b.fdiv(f, b.fadd(f, build_constant(floats, 2)))
        series = _emit_polynomial(b, b.fmul(s, s), [2 / (2 * i + 1) for i in range(terms)])
        exponent_term = b.fmul(b.sitofp(n, floats), build_constant(floats, math.log(2)))
        return multiply_add(b, s, series, exponent_term)

    return lanes(lanes), emit


def _emit_blocks(
    builder: Any, stop: Any, sizes: tuple[int, ...], body: Callable[..., None]
) -> None:
    """Cover `range(stop)` with calls of `body(start, size)`, using the largest size that fits."""
    start = _INDEX(0)
    for size in sizes:
        end = builder.sub(stop, builder.srem(builder.sub(stop, start), _INDEX(size)))
        with cgutils.for_range_slice(builder, start, end, _INDEX(size)) as (index, _):
            body(index, size)
        start = end


def _emit_indexes(builder: Any, start: Any, count: int, step: int = 1) -> list[Any]:
    return [builder.add(start, _INDEX(i * step)) for i in range(count)]


class _Accumulators:
    """A grid of vector sums, which LLVM keeps in registers."""

    def __init__(self, builder: Any, dtype: Any, rows: int, columns: int) -> None:
        self.builder, vector = builder, get_vector_type(dtype)
        self.grid = [
            [cgutils.alloca_once(builder, vector) for _ in range(columns)] for _ in range(rows)
        ]
        for row in self.grid:
            for accumulator in row:
                builder.store(build_constant(vector, 0), accumulator)

    @contextmanager
    def emit_loop(self, stop: Any, step: int) -> Iterator[Any]:
        with cgutils.for_range_slice(self.builder, _INDEX(0), stop, _INDEX(step)) as (index, _):
            yield index

    def add_outer(self, left: list[Any], right: list[Any]) -> None:
        for a, row in zip(left, self.grid, strict=True):
            for b, accumulator in zip(right, row, strict=True):
                updated = multiply_add(self.builder, a, b, self.builder.load(accumulator))
                self.builder.store(updated, accumulator)

    def load_sums(self) -> list[list[Any]]:
        return [[self.builder.load(accumulator) for accumulator in row] for row in self.grid]


def _get_accessors(context: Any, builder: Any, signature: Any, values: Any) -> list[ArrayAccessor]:
    return [ArrayAccessor(context, builder, signature.args[i], values[i]) for i in range(3)]


@intrinsic
def dot_rows(typing: Any, weight: Any, tile: Any, logits: Any, count: Any) -> Any:
    """Compute `logits[:, :count] = weight @ tile[:count].T`, with `count` rounded up to four.

    Like `add_rows`, it keeps a block of its result in registers. A BLAS product would need a copy
    of all centered rows, and torch's MKL runs at about half this rate on AMD processors. The rows
    of `tile` and `weight` are padded to whole vectors, and `tile` has a multiple of four rows.
    """
    lanes = Lanes(tile.dtype).count

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        w, x, z = _get_accessors(context, builder, signature, values)

        def emit_block(first_output: Any, size: int) -> None:
            outputs = _emit_indexes(builder, first_output, size)
            rows = cgutils.for_range_slice(builder, _INDEX(0), values[3], _INDEX(ROW_STEP))
            with rows as (i, _):
                grid = _Accumulators(builder, tile.dtype, size, ROW_STEP)
                with grid.emit_loop(x.shape[1], lanes) as j:
                    vectors = [x.load(row, j) for row in _emit_indexes(builder, i, ROW_STEP)]
                    grid.add_outer([w.load(k, j) for k in outputs], vectors)
                sums = sum_vectors(builder, [vector for row in grid.load_sums() for vector in row])
                for n, k in enumerate(outputs):
                    indexes = range(n * ROW_STEP, (n + 1) * ROW_STEP)
                    z.store(k, i, shuffle(builder, sums, sums, indexes))

        _emit_blocks(builder, w.shape[0], _OUTPUT_STEPS, emit_block)

    return types.void(weight, tile, logits, types.intp), emit


@intrinsic
def add_rows(typing: Any, factors: Any, tile: Any, out: Any, count: Any, width: Any) -> Any:
    """Compute `out[:, :width] += factors[:, :count] @ tile[:count, :width]`, in whole vectors.

    `out` is float64, so the rounding errors of float32 tiles do not accumulate.
    """
    lanes = Lanes(tile.dtype).count

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        r, x, g = _get_accessors(context, builder, signature, values)

        def emit_strip(first_vector: Any, vectors: int) -> None:
            first_column = builder.mul(first_vector, _INDEX(lanes))
            columns = _emit_indexes(builder, first_column, vectors, lanes)

            def emit_block(first_output: Any, size: int) -> None:
                outputs = _emit_indexes(builder, first_output, size)
                grid = _Accumulators(builder, tile.dtype, size, vectors)
                with grid.emit_loop(values[3], 1) as i:
                    left = [splat(builder, r.load_scalar(k, i), lanes) for k in outputs]
                    grid.add_outer(left, [x.load(i, j) for j in columns])
                for k, row in zip(outputs, grid.load_sums(), strict=True):
                    for j, accumulator in zip(columns, row, strict=True):
                        previous = g.load(k, j, lanes)
                        addend = convert(builder, accumulator, previous.type)
                        g.store(k, j, builder.fadd(previous, addend))

            _emit_blocks(builder, r.shape[0], _OUTPUT_STEPS, emit_block)

        vectors = builder.sdiv(builder.add(values[4], _INDEX(lanes - 1)), _INDEX(lanes))
        _emit_blocks(builder, vectors, (4, 3, 1), emit_strip)

    return types.void(factors, tile, out, types.intp, types.intp), emit
