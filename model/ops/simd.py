"""CPU kernels in Python: numba's loops, on vectors of LANES neighbouring channels.

LLVM does not vectorise a loop that writes to dozens of places, so the vectors are explicit. numba
compiles a kernel at its first use and keeps it on disk until the kernel's own file changes.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from torch import Tensor

from model.ops.cpu import LANES

_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class Vector(types.Type):
    pass


vector = Vector("Vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _place(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array, index = signature.args[:2]
    places = zip(cgutils.unpack_tuple(builder, values[1]), index, strict=True)
    indices = [context.cast(builder, place, kind, types.intp) for place, kind in places]
    structure = context.make_array(array)(context, builder, values[0])
    return cgutils.get_item_pointer(context, builder, array, structure, indices)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.bitcast(_place(context, builder, signature, values), _VECTOR.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The floats from `array[index]` on. Bounds are not checked."""
    return vector(array, index), lambda c, b, s, v: b.load(_address(c, b, s, v), align=4)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=4)

    return types.void(array, index, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for a line to be brought into the second-level cache. Any address will do."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, number = _address(context, builder, signature, values), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, number(0), number(2), number(1)])

    return types.void(array, index), emit


def _in_every_lane(builder: Any, single: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), single, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """A number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _in_every_lane(builder, context.cast(builder, values[0], number, types.float32))

    return vector(number), emit


@intrinsic
def spread(_: Any, array: Any, index: Any) -> Any:
    """`splat(array[index])`, without numba's check for a negative index."""
    return vector(array, index), lambda c, b, s, v: _in_every_lane(b, b.load(_place(c, b, s, v)))


@intrinsic
def if_greater(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, `then if a > b else otherwise`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *values[:2]), *values[2:])

    return vector(vector, vector, vector, vector), emit


def _arithmetic(operation: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return vector(a, b), lambda c, b, s, v: getattr(b, instruction)(*v, flags=("contract",))

    @overload(operation)
    def choose(a, b):  # type: ignore[no-untyped-def]  # numba wants the lambdas' very signature
        if b == vector:
            return (lambda a, b: apply(a, b)) if a == vector else lambda a, b: apply(splat(a), b)


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")

step = numba.njit(error_model="numpy")
inline = numba.njit(forceinline=True, error_model="numpy")


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """It takes contiguous tensors as arrays, and its `prange` runs on PyTorch's threads."""
    function.__qualname__ += f"_{LANES}"  # names it on disk, which other CPUs may share
    compiled = numba.njit(function, parallel=True, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # no folder can be written to
        compiled.enable_caching()

    def launch(*arguments: Any) -> None:
        numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
        compiled(*(a.detach().numpy() if isinstance(a, Tensor) else a for a in arguments))

    return launch


def share_threads() -> bool:
    """Start numba on OpenMP, as PyTorch is. A pool of its own would fight PyTorch's for cores."""
    threads = torch.get_num_threads()
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.get_num_threads()  # starts it, which resets OpenMP's count
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return numba.threading_layer() == "omp"
