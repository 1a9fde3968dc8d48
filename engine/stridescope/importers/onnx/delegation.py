"""Running a node that Stridescope cannot lower in ONNX Runtime, as a model of that one node."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx

from stridescope.errors import InputError, ModelError, StridescopeError
from stridescope.importers.converter import OptionalInputs
from stridescope.importers.lazy_weights import validate_tensor_type
from stridescope.importers.onnx.dtypes import build_type_proto, make_tensor_type
from stridescope.importers.onnx.file import iterate_graphs, iterate_tensors
from stridescope.importers.onnx.host_implementations import build_attribute_proto, build_tensor_proto
from stridescope.importers.onnx.ops.registry import OnnxOp, OnnxSubgraph
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.host_values import STRING, decode_strings, encode_strings
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, TensorType
from stridescope.lowering.control import UNKNOWN_DIM, call_host
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.host import DelegatedCall

_BUILT_IN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
"""Not com.microsoft.nchwc, whose block size depends on the CPU that saved the model."""
_CODE_LOADING_OPS = frozenset({"EPContext", "PythonOp", "PythonOpGrad", "ATen", "TritonOp"})
"""Their attributes name or contain code."""
_RANDOM_OPS = frozenset({"Multinomial", "Sampling", "BiasDropout", "BitmaskDropout", "BitmaskBiasDropout"})
_IR_VERSION = 10
_MAX_TRIAL_ELEMENT_COUNT = 1 << 22
_MAX_TRIAL_WEIGHT_COUNT = 1 << 26
_UNIMPLEMENTED_PATTERN = re.compile(r"not[ _](supported|implemented)", re.IGNORECASE)


def delegate_node(
    op: OnnxOp, emit: Emitter, inputs: Sequence[Value], declared_types: Sequence[TensorType | None], reason: str
) -> Sequence[Value] | None:
    """Implements `Composite.delegate`."""
    if op.domain not in _BUILT_IN_DOMAINS or op.name in _RANDOM_OPS or not find_spec("onnxruntime"):
        return None
    # Slow to import, and few models need it.
    from stridescope.backends.onnxruntime import sessions

    dim_names: dict[Dim, str] = {}
    try:
        model, feeds = _build_model(op, inputs, dim_names)
        requested_types = list(itertools.compress(declared_types, op.requested_outputs))
        for output, declared in zip(model.graph.output, requested_types, strict=True):
            # Some ops leave the element type of an output to its declaration.
            if declared:
                output.type.CopyFrom(build_type_proto(replace(declared, is_ranked=False), {}))
        session = sessions.create_isolated_session(model)
        load_weights = cache(lambda: {name: x.weight.load() for name, x in feeds.items() if x.weight})
        variables = {name: x for name, x in feeds.items() if not x.weight}
        output_names = [output.name for output in model.graph.output]

        def run_node(*arrays: Any) -> list[Any]:
            values = load_weights() | {
                name: decode_strings(array) if x.type.declared_dtype == STRING else array
                for (name, x), array in zip(variables.items(), arrays, strict=True)
            }
            results = sessions.run_session(session, values, output_names).values()
            return [encode_strings(result) if result.dtype == object else result for result in results]

        dims_by_name = {name: size for size, name in dim_names.items()}
        types = [
            _merge_types(_parse_output_type(output, dims_by_name), declared, dim_names)
            for output, declared in zip(session.get_outputs(), requested_types, strict=True)
        ]
        if not all(type.is_ranked for type in types):
            arrays = run_node(*map(_make_trial_input, variables.values())) if not op.subgraphs else ()
            types = [
                type if type.is_ranked else replace(type, shape=(UNKNOWN_DIM,) * array.ndim, is_ranked=True)
                for type, array in zip(types, arrays, strict=True)
            ]
        elif op.converter and not op.subgraphs and _lacks_kernel(run_node, inputs, variables.values()):
            return None
        types = [validate_tensor_type("result", type) for type in types]
    except (StridescopeError, ValueError, TypeError, KeyError):
        return None

    def compute_results(*arrays: Any) -> list[Any]:
        results = run_node(*arrays)
        _validate_shapes([*(x.type for x in variables.values()), *types], [*arrays, *results])
        return results

    host_reason = f"ONNX Runtime computes it, because {reason}."
    results = call_host(
        emit, op.title, host_reason, compute_results, list(variables.values()), *types, op_class=DelegatedCall
    )
    values = iter(results)
    return [next(values) if is_requested else results[0] for is_requested in op.requested_outputs]


OnnxOp.delegate = delegate_node  # type: ignore[assignment, method-assign]


def _build_model(
    op: OnnxOp, inputs: Sequence[Value], dim_names: dict[Dim, str]
) -> tuple[onnx.ModelProto, dict[str, Value]]:
    """Return the self-contained model, and the values that each run feeds. Raise ModelError if it is not allowed."""
    remaining = iter(inputs)
    positional: OptionalInputs = [next(remaining) if is_present else None for is_present in op.present_inputs]
    input_names = [f"stridescope_input_{index}" if x else "" for index, x in enumerate(positional)]
    output_names = [f"stridescope_output_{index}" if x else "" for index, x in enumerate(op.requested_outputs)]
    named_values = {name: x for name, x in zip(input_names, positional, strict=True) if x}
    captured_keys: Sequence[Any] = op.captured_keys
    named_values |= {name: x for (_, name), x in zip(captured_keys, remaining, strict=True)}
    node = onnx.helper.make_node(op.name, input_names, output_names, domain=op.domain)
    node.attribute.extend(build_attribute_proto(op, *item) for item in op.attribute_values.items())
    graph = onnx.GraphProto(name="node", node=[node], output=[{"name": name} for name in output_names if name])
    feeds = {}
    for name, x in named_values.items():
        # Shape inference reads small constants, and the Python API cannot feed narrow types.
        if x.weight and (x.type.is_small or x.type.declared_dtype):
            graph.initializer.append(build_tensor_proto(x.weight.load(), x.type, name))
        elif x.type.declared_dtype not in (None, STRING):
            raise ModelError(f"an input has the type {x.type.declared_dtype}")
        else:
            graph.input.append(onnx.helper.make_value_info(name, build_type_proto(x.type, dim_names)))
            feeds[name] = x
    nested_nodes = (x for subgraph in iterate_graphs(graph) for x in subgraph.node)
    if any(x.domain not in _BUILT_IN_DOMAINS or x.op_type in _CODE_LOADING_OPS for x in nested_nodes):
        raise ModelError("it loads code")
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in iterate_tensors(node)):
        raise ModelError("its body refers to another file")
    opsets = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1} | {op.domain: op.opset}
    for value in op.attribute_values.values():
        opsets |= value.opsets if isinstance(value, OnnxSubgraph) else {}
    imports = [onnx.helper.make_opsetid(*item) for item in opsets.items() if item[0] in _BUILT_IN_DOMAINS]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION), feeds


def _parse_output_type(output: Any, dims_by_name: dict[str, Dim]) -> TensorType:
    """ONNX Runtime gives the shape [] both for a scalar and for an unknown rank."""
    element_name = output.type.removeprefix("tensor(").removesuffix(")").upper()
    shape = [x if isinstance(x, int) and x >= 0 else dims_by_name.get(x, UNKNOWN_DIM) for x in output.shape]
    type = make_tensor_type(onnx.TensorProto.DataType.Value(element_name), tuple(shape))
    if type.declared_dtype not in (None, STRING):
        raise ModelError(f"an output has the type {type.declared_dtype}")
    return replace(type, is_ranked=bool(shape))


def _merge_types(inferred: TensorType, declared: TensorType | None, known_dims: Iterable[Dim]) -> TensorType:
    """Fill in what ONNX Runtime does not infer from the file's declaration."""
    if not (declared and declared.is_ranked) or (inferred.is_ranked and inferred.rank != declared.rank):
        return inferred
    declared_shape = [size if isinstance(size, int) or size in known_dims else UNKNOWN_DIM for size in declared.shape]
    pairs = zip(inferred.shape or declared_shape, declared_shape, strict=True)
    return replace(inferred, shape=tuple(b if a == UNKNOWN_DIM else a for a, b in pairs), is_ranked=True)


def _lacks_kernel(run_node: Callable[..., Any], inputs: Sequence[Value], variables: Iterable[Value]) -> bool:
    """Return whether a trial run reports an unimplemented form, which ONNX Runtime accepts when it loads a node."""
    if any(dims.estimate_size(x.type.element_count) > _MAX_TRIAL_WEIGHT_COUNT for x in inputs if x.weight):
        return False
    try:
        run_node(*map(_make_trial_input, variables))
    except StridescopeError as error:
        return bool(_UNIMPLEMENTED_PATTERN.search(str(error)))
    return False


def _make_trial_input(value: Value) -> Any:
    sizes = SymbolBindings({}, default=2)
    if value.type.sequence_element or sizes(value.type.element_count) > _MAX_TRIAL_ELEMENT_COUNT:
        raise ModelError("the rank of its result cannot be inferred")
    if value.type.declared_dtype == STRING:
        return np.full(sizes.evaluate_shape(value.shape), encode_strings("1"))
    if value.type.values is not None:
        elements = np.array(sizes.evaluate_shape(value.type.values))
        return elements.reshape(sizes.evaluate_shape(value.shape)).astype(DTYPES[value.dtype])
    return np.ones(sizes.evaluate_shape(value.shape), DTYPES[value.dtype])


def _validate_shapes(types: Sequence[TensorType], arrays: Sequence[Any]) -> None:
    """The plan's kernels are compiled for `types`, which come from sources that can be wrong."""
    sizes: dict[Dim, int] = {}
    for type, array in zip(types, arrays, strict=True):
        if type.sequence_element:
            continue
        pairs = [pair for pair in zip(type.shape, array.shape, strict=False) if pair[0] != UNKNOWN_DIM]
        if array.ndim != type.rank or any(
            size != (dim if isinstance(dim, int) else sizes.setdefault(dim, size)) for dim, size in pairs
        ):
            raise InputError(
                f"ONNX Runtime returned the shape {list(array.shape)}, and {dims.format_shape(type.shape)} is declared"
            )
