"""The fallback for a node that no converter lowers: its op's function body, or a host implementation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from stridescope.errors import InputError, ModelError
from stridescope.importers.converter import OptionalInputs
from stridescope.importers.lazy_weights import validate_tensor_type
from stridescope.importers.onnx.dtypes import build_type_proto, get_numpy_dtype, parse_type_proto
from stridescope.importers.onnx.graph import build_function_graph
from stridescope.importers.onnx.host_implementations import HOST_IMPLEMENTATIONS, HostImplementation, build_node_proto
from stridescope.importers.onnx.ops.host_calls import HostFunction, emit_host_call
from stridescope.importers.onnx.ops.registry import OnnxOp
from stridescope.ir.dims import Dim
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array, TensorType
from stridescope.ir.weights import Weight
from stridescope.lowering.control import UNKNOWN_DIM, inline_graph
from stridescope.lowering.emit import Emitter, Value

_MAX_TRIAL_ELEMENT_COUNT = 1 << 22
_INFERENCE_ERRORS = (RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError)

FUNCTION_BODY_VERSIONS: dict[str, tuple[int, ...]] = {
    "BlackmanWindow": (17,),
    "CastLike": (19, 21, 23, 24, 25),
    "CausalConvWithState": (27, 29),
    "CenterCropPad": (18,),
    "GeGLU": (29,),
    "GroupedMatMul": (29,),
    "HammingWindow": (17, 29),
    "HannWindow": (17,),
    "LayerNormalization": (17,),
    "LinearAttention": (27, 29),
    "LogCumSumExp": (29,),
    "Mish": (18, 22),
    "NegativeLogLikelihoodLoss": (12, 13, 22),
    "Pack": (29,),
    "SequenceMap": (17,),
    "SoftmaxCrossEntropyLoss": (12, 13),
    "Softsign": (1, 22),
    "SwiGLU": (28,),
    "Swish": (24,),
    "Unpack": (29,),
    "ai.onnx.preview.FlexAttention": (1,),
}
"""The `since_version` of each schema whose function body was checked. A body can contradict its specification."""


def expand_fallback(
    emit: Emitter, op: OnnxOp, inputs: OptionalInputs, unsupported_reason: str | None
) -> Sequence[Value]:
    """`unsupported_reason` is why the op's converter could not lower the node, or None if the op has no converter."""
    schema = op.schema
    if schema is None or op.captured_keys:
        raise ModelError(unsupported_reason or f"this op is not supported{_format_opset_suffix(op)}")
    version, present_inputs = schema.since_version, list(filter(None, inputs))
    implementation = HOST_IMPLEMENTATIONS.get(op.title)
    if implementation and version in (implementation.versions or (version,)):
        # A node that is lowered at run time has only constant inputs, and must not be deferred again.
        if implementation.versions or not all(value.weight for value in present_inputs):
            return _emit_host_node(emit, op, inputs, implementation, unsupported_reason)
    elif version in FUNCTION_BODY_VERSIONS.get(op.title, ()) and (function := _get_function_body(op, schema, inputs)):
        defaults = [attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.name]
        return inline_graph(emit, build_function_graph(function, op, defaults), present_inputs, keep_names=False)
    problem = f"version {version} of this op has no checked implementation"
    raise ModelError(f"{unsupported_reason}, and {problem} on the host" if unsupported_reason else problem)


OnnxOp.fallback = expand_fallback


def _format_opset_suffix(op: OnnxOp) -> str:
    is_defined_in_another_opset = op.name.isascii() and op.domain.isascii() and onnx.defs.has(op.name, op.domain)
    return f" in opset {op.opset}" if is_defined_in_another_opset else ""


def _get_function_body(op: OnnxOp, schema: Any, inputs: OptionalInputs) -> Any:
    """Return the body of the nearest opset, if any. An op's old versions often have one only in a later opset."""
    fixed_versions = schema.function_opset_versions
    versions = [*fixed_versions, *schema.context_dependent_function_opset_versions]
    version = min(versions, key=lambda version: (version > op.opset, abs(version - op.opset)))
    try:
        if version in fixed_versions:
            serialized = schema.get_function_with_opset_version(version)
        else:
            dim_names: dict[Dim, str] = {}
            types = [
                (build_type_proto(x.type, dim_names) if x else onnx.TypeProto()).SerializeToString() for x in inputs
            ]
            node = build_node_proto(op).SerializeToString()
            serialized = schema.get_context_dependent_function_with_opset_version(version, node, types)
    except _INFERENCE_ERRORS as error:
        raise ModelError(op.describe_invalid_node(inputs)) from error
    function = onnx.FunctionProto.FromString(serialized)
    return function if function.node else None


def _emit_host_node(
    emit: Emitter,
    op: OnnxOp,
    inputs: OptionalInputs,
    implementation: HostImplementation,
    unsupported_reason: str | None,
) -> Sequence[Value]:
    function, present_inputs = implementation.build_function(op), list(filter(None, inputs))
    # For bfloat16 and the other narrow types, the file's dtype differs from the plan's storage dtype.
    file_dtypes = [get_numpy_dtype(value.type) if value else None for value in inputs]
    result_types: list[TensorType] = []

    def compute_results(*arrays: Array, seed: int | None = None) -> Sequence[Any]:
        remaining = iter(arrays)
        arguments = [None if dtype is None else np.asarray(next(remaining), dtype) for dtype in file_dtypes]
        results = function(*arguments, seed=op.get("seed", seed)) if implementation.is_random else function(*arguments)
        if not result_types:
            return results
        return [np.asarray(x, get_numpy_dtype(type)) for x, type in zip(results, result_types, strict=False)]

    try:
        result_types += _infer_result_types(op, inputs, compute_results)
    except ModelError:
        emit.specialization_keys = emit.specialization_keys.union(
            *(x.find_roots() for x in present_inputs if x.rank < 2 and x.type.is_small)
        )
        raise
    reason = f"{implementation.library} computes it, because {unsupported_reason or 'it has no kernel'}."
    return emit_host_call(
        emit, op, compute_results, present_inputs, *result_types, reason=reason, is_random=implementation.is_random
    )


def _infer_result_types(op: OnnxOp, inputs: OptionalInputs, function: HostFunction) -> list[TensorType]:
    assert op.schema is not None
    dim_names: dict[Dim, str] = {}
    named_inputs = {f"in{index}": value for index, value in enumerate(inputs) if value}
    types = {name: build_type_proto(value.type, dim_names) for name, value in named_inputs.items()}
    constants = {
        name: onnx.numpy_helper.from_array(value.weight.load().astype(get_numpy_dtype(value.type)), name)
        for name, value in named_inputs.items()
        if value.weight and value.type.is_small
    }
    node = build_node_proto(replace(op, requested_outputs=(True,) * op.output_count))
    opsets = [onnx.helper.make_opsetid(op.domain, op.opset)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(op.schema, node, types, constants, opset_imports=opsets)
    except _INFERENCE_ERRORS as error:
        raise ModelError(op.describe_invalid_node(inputs)) from error
    dims_by_name = {name: size for size, name in dim_names.items()}
    results = [
        parse_type_proto(proto, lambda _, name: dims_by_name.get(name, UNKNOWN_DIM))
        if proto.WhichOneof("value")
        else None
        for proto in (inferred.get(name, onnx.TypeProto()) for name in node.output)
    ]
    if not all(type and type.is_ranked for type in results):
        arrays = _run_trial(op, inputs, function)
        for index, (type, array) in enumerate(zip(results, arrays, strict=False)):
            if not (type and type.is_ranked):
                element = replace(type, is_ranked=True) if type else Weight.from_array(np.zeros((), array.dtype)).type
                results[index] = element.with_shape([UNKNOWN_DIM] * array.ndim)
    return [validate_tensor_type("result", type) for type in results if type]


def _run_trial(op: OnnxOp, inputs: OptionalInputs, function: HostFunction) -> list[Array]:
    """Run `function` on placeholder inputs, to find the ranks that ONNX's shape inference leaves unknown."""
    assert op.schema is not None
    sizes = SymbolBindings({}, default=2)
    axes = [value for value, parameter in zip(inputs, op.schema.inputs, strict=False) if parameter.name == "axes"]

    def make_placeholder(value: Value) -> Array:
        if value.type.sequence_element or sizes(value.type.element_count) > _MAX_TRIAL_ELEMENT_COUNT:
            raise ModelError("the rank of its result cannot be inferred")
        if value.weight:
            return value.weight.load()
        if value in axes:
            return np.arange(sizes(value.type.element_count), dtype=DTYPES[value.dtype])
        shape = (1,) * value.rank if op.name == "Squeeze" else sizes.evaluate_shape(value.shape)
        return np.ones(shape, DTYPES[value.dtype])

    try:
        with np.errstate(all="ignore"):
            return [np.asarray(x) for x in function(*map(make_placeholder, filter(None, inputs)))]
    except InputError as error:
        raise ModelError(f"the rank of its result cannot be inferred; {error}") from error
