"""Sixteen floats as one Numba value, so that kernels are vectorised by construction.

LLVM maps the type onto the SIMD registers that the CPU has. Arithmetic mixes lanes with plain numbers, and a
comparison gives lanes of 0 or 1. Numba's cache does not watch this file: after editing it, touch `cpu_kernels.py`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # callers do not pass the typing context, which its own type asks for
WIDTH = 16
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(32), WIDTH)
_CELL = ir.VectorType(ir.FloatType(), 4)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: types.Type) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, picks: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), picks))


def _splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    vector = builder.insert_element(ir.VectorType(scalar.type, WIDTH)(ir.Undefined), scalar, ir.IntType(32)(0))
    return _shuffle(builder, vector, vector, [0] * WIDTH)


def _call(builder: ir.IRBuilder, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, arguments, fastmath=("nnan", "nsz") if "reduce" in name else ())


def _on_lanes(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """A Numba code generator that turns every argument into lanes and hands them to `emit(builder, ...)`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        vectors = [
            value if kind == _lanes else _splat(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(arguments, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return generate


def _define_operator(function: Callable[..., Any], emit: Callable[..., ir.Value]) -> None:
    type_callable(function)(lambda _: lambda left, right: _lanes if _lanes in (left, right) else None)
    for kinds in (_lanes, _lanes), (_lanes, types.Number), (types.Number, _lanes):
        lower_builtin(function, *kinds)(_on_lanes(emit))


_define_operator(operator.add, lambda builder, a, b: builder.fadd(a, b))
_define_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b))
_define_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b))
_define_operator(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define_operator(operator.gt, lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(">", a, b), _FLOATS))
_define_operator(operator.ge, lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(">=", a, b), _FLOATS))


def _unary(name: str, returns: types.Type = _lanes) -> Any:
    result = _FLOATS if returns == _lanes else ir.FloatType()
    return intrinsic(lambda _, a: (returns(a), _on_lanes(lambda builder, a: _call(builder, name, result, a))))


def _choice(comparison: str) -> Any:
    """Picks the first argument where the comparison holds; so NaN in the first gives the second."""
    generate = _on_lanes(lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b))
    return intrinsic(lambda _, a, b: (_lanes(a, b), generate))


absolute, floor, sqrt = _unary("fabs"), _unary("floor"), _unary("sqrt")
lowest, highest = _unary("vector.reduce.fmin", types.float32), _unary("vector.reduce.fmax", types.float32)
minimum, maximum = _choice("<"), _choice(">")


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanes(a, b, c), _on_lanes(lambda builder, *terms: _call(builder, "fmuladd", _FLOATS, *terms))


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Any:
    def emit(builder: ir.IRBuilder, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered("!=", condition, _FLOATS(None)), a, b)

    return _lanes(condition, a, b), _on_lanes(emit)


@intrinsic
def counting_from(_: Any, start: Any) -> Any:
    """start, start + 1, ..., start + 15."""
    return _lanes(start), _on_lanes(lambda builder, a: builder.fadd(a, _FLOATS([float(n) for n in range(WIDTH)])))


def _element(context: Any, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, *index: ir.Value) -> Any:
    """A pointer to array[*index, 0, ...], and the array's shape."""
    fields = context.make_array(kind)(context, builder, array)
    full_index = [*index, *[index[0].type(0)] * (kind.ndim - len(index))]
    pointer = cgutils.get_item_pointer(context, builder, kind, fields, full_index)
    return pointer, cgutils.unpack_tuple(builder, fields.shape)


def _stretch(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
    """A pointer to array[i, j, k], and the mask of the lanes that lie before the end of that line."""
    pointer, shape = _element(context, builder, signature.args[0], *arguments[:4])
    remaining = builder.trunc(builder.sub(shape[2], arguments[3]), ir.IntType(32))
    mask = builder.icmp_signed("<", _INTEGERS(list(range(WIDTH))), _splat(builder, remaining))
    return builder.bitcast(pointer, _FLOATS.as_pointer()), ir.IntType(32)(4), mask


@intrinsic
def load(_: Any, array: Any, i: Any, j: Any, k: Any) -> Any:
    """array[i, j, k:k + 16] of a contiguous array, with zeros past the end of the line."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        return _call(builder, "masked.load", _FLOATS, *_stretch(context, builder, signature, arguments), _FLOATS(None))

    return _lanes(array, types.intp, types.intp, types.intp), generate


@intrinsic
def store(_: Any, array: Any, i: Any, j: Any, k: Any, values: Any) -> Any:
    """Sets array[i, j, k:k + 16] of a contiguous array, up to the end of the line."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        _call(builder, "masked.store", ir.VoidType(), arguments[4], *_stretch(context, builder, signature, arguments))

    return types.none(array, types.intp, types.intp, types.intp, _lanes), generate


@intrinsic
def cell_offsets(_: Any, rows: Any, columns: Any, width: Any) -> Any:
    """Where whole-numbered cells start in their image: integers, carried in the bits of the lanes."""

    def emit(builder: ir.IRBuilder, *vectors: ir.Value) -> ir.Value:
        rows, columns, width = (builder.fptosi(vector, _INTEGERS) for vector in vectors)
        cells = builder.add(builder.mul(rows, width), columns)
        return builder.bitcast(builder.shl(cells, _INTEGERS([2] * WIDTH)), _FLOATS)

    return _lanes(rows, columns, width), _on_lanes(emit)


def _cell_pointers(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> list[ir.Value]:
    first, _ = _element(context, builder, signature.args[0], *arguments[:2])
    offsets, _ = _element(context, builder, signature.args[2], arguments[2], arguments[1])
    offsets = builder.bitcast(offsets, ir.IntType(32).as_pointer())
    steps = (builder.load(builder.gep(offsets, [ir.IntType(32)(lane)])) for lane in range(WIDTH))
    return [builder.bitcast(builder.gep(first, [step]), _CELL.as_pointer()) for step in steps]


def _transposed(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Four vectors, with each of their four 4×4 blocks transposed."""

    def mix(first: ir.Value, second: ir.Value, *picks: int) -> ir.Value:
        return _shuffle(builder, first, second, [block + pick for block in range(0, WIDTH, 4) for pick in picks])

    a, b, c, d = vectors
    low = mix(a, b, 0, WIDTH, 1, WIDTH + 1), mix(c, d, 0, WIDTH, 1, WIDTH + 1)
    high = mix(a, b, 2, WIDTH + 2, 3, WIDTH + 3), mix(c, d, 2, WIDTH + 2, 3, WIDTH + 3)
    return [mix(*pair, n, n + 1, WIDTH + n, WIDTH + n + 1) for pair in (low, high) for n in (0, 2)]


@intrinsic
def read_cells(_: Any, cells: Any, image: Any, plan: Any) -> Any:
    """Four lanes: the numbers in the cells of `image` at the `cell_offsets` in plan[image, 0], unchecked."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        read = [builder.load(pointer, align=4) for pointer in _cell_pointers(context, builder, signature, arguments)]
        halves = [_shuffle(builder, read[n], read[n + 4], list(range(8))) for n in (0, 1, 2, 3, 8, 9, 10, 11)]
        vectors = [_shuffle(builder, halves[n], halves[n + 4], list(range(WIDTH))) for n in range(4)]
        return context.make_tuple(builder, signature.return_type, _transposed(builder, vectors))

    return types.UniTuple(_lanes, 4)(cells, types.intp, plan), generate


@intrinsic
def add_to_cells(_: Any, cells: Any, image: Any, plan: Any, values: Any) -> Any:
    """The transpose of `read_cells`. Lanes may share a cell."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        vectors = _transposed(builder, cgutils.unpack_tuple(builder, arguments[3]))
        pointers = _cell_pointers(context, builder, signature, arguments)
        for vector, pointers_of_vector in zip(vectors, (pointers[n::4] for n in range(4)), strict=True):
            for block, pointer in enumerate(pointers_of_vector):
                value = _shuffle(builder, vector, vector, list(range(4 * block, 4 * block + 4)))
                builder.store(builder.fadd(builder.load(pointer, align=4), value), pointer, align=4)

    return types.none(cells, types.intp, plan, values), generate


def _entry(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
    return builder.bitcast(_element(context, builder, signature.args[0], *arguments[:3])[0], _FLOATS.as_pointer())


@intrinsic
def get(_: Any, array: Any, i: Any, j: Any) -> Any:
    """array[i, j] of a contiguous array whose last axis is 16 long."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        return builder.load(_entry(context, builder, signature, arguments), align=4)

    return _lanes(array, types.intp, types.intp), generate


@intrinsic
def put(_: Any, array: Any, i: Any, j: Any, values: Any) -> Any:
    """Sets what `get` reads."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        builder.store(arguments[3], _entry(context, builder, signature, arguments), align=4)

    return types.none(array, types.intp, types.intp, _lanes), generate
