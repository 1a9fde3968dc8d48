"""Emitting a numpy function as a host node."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridescope.errors import InputError
from stridescope.importers.converter import format_value
from stridescope.importers.lazy_weights import make_in_memory_weight
from stridescope.importers.onnx.ops.registry import OnnxOp
from stridescope.ir import dims
from stridescope.ir.types import DTYPE_NAMES, DTYPES, TensorType
from stridescope.ir.weights import MAX_IN_MEMORY_ELEMENTS
from stridescope.lowering.control import call_host
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.base import Constant
from stridescope.ops.host import HostCall, RandomCall

type HostFunction = Callable[..., Sequence[Any]]
_MAX_DESCRIBED_ELEMENT_COUNT = 4


def emit_host_call(
    emit: Emitter,
    op: OnnxOp,
    function: HostFunction,
    inputs: Sequence[Value],
    *types: TensorType,
    reason: str = "numpy computes it, because it has no kernel.",
    is_random: bool = False,
) -> list[Value]:
    """Emit `function(*inputs)` as a host node, or as constants if the inputs are constant and the results small.

    Args:
        function: Returns one array for each of `types`, to which it is cast.
        is_random: Whether `function` draws random numbers. It then takes the keyword argument `seed`.
    """

    def compute_results(*arrays: Any, **keywords: Any) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                pairs = zip(function(*arrays, **keywords), types, strict=False)
                return [np.asarray(x).astype(DTYPES[type.dtype], copy=False) for x, type in pairs]
        except (ValueError, IndexError) as error:
            raise InputError(describe_invalid_arrays(op, arrays)) from error

    weights = [value.weight for value in inputs if value.weight and value.weight.is_in_memory]
    is_small = all(dims.get_bounds(type.element_count)[1] <= MAX_IN_MEMORY_ELEMENTS for type in types)
    if len(weights) < len(inputs) or is_random or not is_small:
        op_class = RandomCall if is_random else HostCall
        return call_host(emit, op.title, reason, compute_results, inputs, *types, op_class=op_class)
    for value in inputs:
        value.mark_read()
    results = zip(compute_results(*(weight.load() for weight in weights)), types, strict=True)
    return [emit(Constant(make_in_memory_weight(array, type.declared_dtype))) for array, type in results]


def describe_invalid_arrays(op: OnnxOp, arrays: Sequence[Any]) -> str:
    """Return the message for a host function that rejected `arrays`, in which None is an omitted input."""

    def describe_array(x: Any) -> str:
        if not isinstance(x, np.ndarray | np.generic):
            return "omitted" if x is None else "sequence"
        description = f"{DTYPE_NAMES.get(x.dtype, x.dtype.name)} {list(x.shape)}"
        if x.size > _MAX_DESCRIBED_ELEMENT_COUNT:
            return description
        return f"{description} = {format_value(tuple(x.ravel().tolist()))}"

    return op.describe_operands(list(map(describe_array, arrays)))
