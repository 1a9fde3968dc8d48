"""The host implementations of ONNX nodes that no converter lowers.

Only the op versions listed here run, and each has been compared with ONNX Runtime or with its specification.
`onnx.reference` often implements only an op's newest version, and ignores attributes that it lacks.
"""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx

from stridescope.errors import InputError, ModelError
from stridescope.importers.lazy_weights import make_in_memory_weight
from stridescope.importers.onnx import numpy_implementations
from stridescope.importers.onnx.dtypes import get_numpy_dtype, make_tensor_type
from stridescope.importers.onnx.ops.host_calls import HostFunction, describe_invalid_arrays
from stridescope.importers.onnx.ops.layers import build_pool
from stridescope.importers.onnx.ops.registry import OnnxOp, OnnxSubgraph
from stridescope.importers.onnx.ops.schemas import get_attribute_defaults
from stridescope.ir.host_values import STRING, decode_strings
from stridescope.ir.types import DTYPES, Array, TensorType, is_float, is_integer
from stridescope.ir.weights import Weight
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.base import Constant

_TRAINING_PREFIX = "ai.onnx.preview.training."


@dataclass(frozen=True)
class HostImplementation:
    library: str
    build_function: Callable[[OnnxOp], HostFunction]
    """Its result takes the inputs by position, in the file's element types, with None for an omitted one."""
    versions: tuple[int, ...] | None
    """The `since_version` of each schema that was checked. None if the op's converter decides."""
    is_random: bool = False


def get_attributes(op: OnnxOp) -> dict[str, Any]:
    """Return the node's attributes, with the defaults of its opset and without hints."""
    assert op.schema is not None
    attributes = {**get_attribute_defaults(op.name, op.domain, op.opset), **op.attribute_values}
    return {name: value for name, value in attributes.items() if name in op.schema.attributes}


def build_node_proto(op: OnnxOp, **overrides: Any) -> onnx.NodeProto:
    """Return the node as a proto, with the inputs named in0, in1, ... and the outputs out0, out1, ..."""
    inputs = [f"in{index}" if is_present else "" for index, is_present in enumerate(op.present_inputs)]
    outputs = [f"out{index}" if is_requested else "" for index, is_requested in enumerate(op.requested_outputs)]
    while inputs and not inputs[-1]:
        inputs.pop()
    proto = onnx.helper.make_node(op.name, inputs, outputs, domain=op.domain)
    proto.attribute.extend(build_attribute_proto(op, *item) for item in (get_attributes(op) | overrides).items())
    return proto


def build_tensor_proto(array: Array, type: TensorType, name: str | None = None) -> onnx.TensorProto:
    """Convert `array` from its storage dtype to the file's element type."""
    is_string = type.declared_dtype == STRING
    return onnx.numpy_helper.from_array(
        decode_strings(array) if is_string else array.astype(get_numpy_dtype(type)), name
    )


def build_attribute_proto(op: OnnxOp, name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, Weight):
        value = build_tensor_proto(value.load(), value.type)
    elif isinstance(value, OnnxSubgraph):
        value = value.proto
    # An empty list does not show its element type.
    attribute_type: Any = None
    if value == ():
        schema: Any = op.schema
        attribute_type = int(schema.attributes[name].type) if schema else onnx.AttributeProto.INTS
    return onnx.helper.make_attribute(name, value, attr_type=attribute_type)


def _build_reference_function(op: OnnxOp, promotes_f16: bool = False) -> HostFunction:
    op = replace(op, requested_outputs=(True,) * op.output_count)

    def build_evaluator(**overrides: Any) -> Any:
        from onnx.reference import ReferenceEvaluator  # Slow to load.

        proto = build_node_proto(op, **overrides)
        inputs, outputs = ([onnx.ValueInfoProto(name=x) for x in names if x] for names in (proto.input, proto.output))
        graph = onnx.helper.make_graph([proto], "node", inputs, outputs)
        return ReferenceEvaluator(graph, opsets={"": onnx.defs.onnx_opset_version()} | {op.domain: op.opset})

    get_evaluator = cache(build_evaluator)

    def run_reference(*arrays: Array | None, seed: int | None = None) -> list[Any]:
        feeds = {f"in{index}": x for index, x in enumerate(arrays) if x is not None}
        if promotes_f16:
            feeds = {n: x.astype(np.float32) if x.dtype.name.endswith("float16") else x for n, x in feeds.items()}
        try:
            with warnings.catch_warnings(action="ignore"):
                evaluator = get_evaluator() if seed is None else build_evaluator(seed=float(abs(seed)))
                return list(evaluator.run(None, feeds))
        except Exception as error:
            # `onnx.reference` raises arbitrary types, and wraps some of them.
            cause = error.__cause__ or error
            if isinstance(cause, ImportError):
                raise InputError(f"it needs the Python module {cause.name!r}, which is not installed") from error
            if isinstance(cause, MemoryError):
                raise InputError("the host has too little memory to compute it") from error
            raise InputError(describe_invalid_arrays(op, arrays)) from error

    return run_reference


def _build_cast_function(op: OnnxOp) -> HostFunction:
    run_reference = _build_reference_function(op)
    is_integer_cast = op.name == "Cast" and is_integer(make_tensor_type(op["to"]).dtype)

    def cast_values(x: Array, *parameters: Array | None) -> list[Array]:
        if is_integer_cast and is_float(_get_element_type(x).dtype):
            # A cast to a 2- or 4-bit integer rounds to nearest even, and `onnx.reference` truncates.
            x = np.rint(x.astype(np.float64)).astype(np.int64)
        [y] = run_reference(x, *parameters)
        if op.opset < 24 and y.dtype.name.endswith("fnuz"):
            # Before opset 24, infinity does not saturate in the types that have no negative zero.
            y = np.where(np.isinf(x), y.dtype.type(np.nan), y)
        return [y]

    return cast_values


def _build_momentum_function(op: OnnxOp) -> HostFunction:
    op.get_choice("mode", ("standard", "nesterov"))
    return _build_reference_function(op)


def _build_numpy_function(function: HostFunction, op: OnnxOp) -> HostFunction:
    attributes = get_attributes(op)
    if unknown := set(attributes).difference(inspect.signature(function).parameters):
        raise ModelError(f"its attribute {min(unknown)!r} is not supported on the host")
    return partial(function, **attributes)


def _build_max_pool_function(op: OnnxOp) -> HostFunction:
    def compute_max_pool(x: Array) -> list[Array]:
        x = x.astype(DTYPES[_get_element_type(x).dtype], copy=False)
        pool = build_pool(op, Value("x", Weight.from_array(x).type), "max")
        return numpy_implementations.compute_max_pool_indices(x, pool, bool(op.get("storage_order")))

    return compute_max_pool


def _get_element_type(x: Array) -> TensorType:
    return make_tensor_type(onnx.helper.np_dtype_to_tensor_dtype(x.dtype))


def _build_lowering_function(op: OnnxOp) -> HostFunction:
    """For a converter that needs constant parameters: each run lowers the node again, with its inputs as constants."""

    def evaluate_primitives(*arrays: Array | None) -> list[Array]:
        with Emitter(op.name).activate() as emit:
            typed_arrays = ((x, _get_element_type(x)) for x in arrays if x is not None)
            weights = [
                make_in_memory_weight(x.astype(DTYPES[type.dtype], copy=False), type.declared_dtype)
                for x, type in typed_arrays
            ]
            inputs = [emit(Constant(weight)).with_declared_dtype(weight.type.declared_dtype) for weight in weights]
            try:
                results = op.expand(emit, *inputs)
            except ModelError as error:
                raise InputError(str(error)) from error
        values: dict[str, Array] = {}
        for node in emit.nodes:
            values[node.id] = node.op.evaluate([values[source] for source in node.inputs])
        return [values[result.id] for result in results]

    return evaluate_primitives


def _use_reference(*versions: int, is_random: bool = False, promotes_f16: bool = False) -> HostImplementation:
    build_function = partial(_build_reference_function, promotes_f16=promotes_f16)
    return HostImplementation("onnx.reference", build_function, versions, is_random)


def _use_numpy(function: HostFunction, *versions: int, is_random: bool = False) -> HostImplementation:
    return HostImplementation("numpy", partial(_build_numpy_function, function), versions, is_random)


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_LOWERED_AT_RUN_TIME: Sequence[str] = (
    *(f"Reduce{name}" for name in _REDUCTIONS),
    *("CumProd", "CumSum", "Pad", "Resize", "Slice", "Split", "Squeeze", "Unsqueeze", "Upsample"),
)
HOST_IMPLEMENTATIONS: dict[str, HostImplementation] = {
    **dict.fromkeys(_LOWERED_AT_RUN_TIME, HostImplementation("numpy", _build_lowering_function, None)),
    "BatchNormalization": _use_numpy(numpy_implementations.compute_batch_normalization, 14, 15),
    "BitCast": _use_reference(26),
    "Cast": HostImplementation("onnx.reference", _build_cast_function, (19, 21, 23, 24, 25, 28)),
    "Col2Im": _use_reference(18, promotes_f16=True),
    "DeformConv": _use_numpy(numpy_implementations.compute_deformable_convolution, 19, 22),
    "DequantizePacked": _use_reference(29),
    "Det": _use_reference(11, 22),
    "DFT": _use_reference(17, 20, promotes_f16=True),
    "Dropout": _use_numpy(numpy_implementations.compute_dropout, 12, 13, 22, is_random=True),
    "Gemm": _use_reference(9, 11, 13, 29),
    "ImageDecoder": _use_reference(20),
    "MaxPool": HostImplementation("numpy", _build_max_pool_function, (8, 10, 11, 12, 22)),
    "MaxRoiPool": _use_numpy(numpy_implementations.compute_max_roi_pool, 1, 22),
    "MelWeightMatrix": _use_reference(17),
    "Multinomial": _use_numpy(numpy_implementations.sample_multinomial, 7, 22, is_random=True),
    "QLinearMatMul": _use_numpy(numpy_implementations.compute_float_qlinear_matmul, 21),
    "QuantizeLinear": HostImplementation("onnx.reference", _build_cast_function, (19, 21, 23, 24, 25, 28)),
    "RandomNormal": _use_reference(1, 22, is_random=True),
    "RandomNormalLike": _use_reference(1, 22, is_random=True),
    "RandomUniform": _use_reference(1, 22, is_random=True),
    "RandomUniformLike": _use_reference(1, 22, is_random=True),
    "ScatterElements": _use_reference(29),
    "ScatterND": _use_reference(29),
    "STFT": _use_numpy(numpy_implementations.compute_stft, 17),
    "Unique": _use_reference(11, 28),
    f"{_TRAINING_PREFIX}Adagrad": _use_reference(1),
    f"{_TRAINING_PREFIX}Adam": _use_numpy(numpy_implementations.compute_adam, 1),
    f"{_TRAINING_PREFIX}Momentum": HostImplementation("onnx.reference", _build_momentum_function, (1,)),
}
