"""Checking a run's inputs against the model, and reading the sizes of its dynamic dims from them."""

import zipfile
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from stridescope.errors import InputError
from stridescope.ir import dims
from stridescope.ir.graph import Graph
from stridescope.ir.host_values import MAP, STRING, encode_sequence_input, encode_string_input, is_encoded_input
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array, TensorType
from stridescope.options import InputSpec


class SharedNameError(InputError):
    """The inputs have different sizes for dims that share a name in the model."""


def get_declared_inputs(graph: Graph) -> dict[str, TensorType]:
    return dict(graph.input_types)


def read_inputs(path: str, names: list[str]) -> dict[str, Array]:
    """Read inputs from a .npz or .npy file.

    Args:
        path: The file. Pickled objects in it are rejected.
        names: The model's input names. A single unnamed array is accepted if there is exactly one.

    Returns:
        Arrays by name, not yet validated against the model.

    Raises:
        InputError: The file cannot be read, or is a .npy file for a model with several inputs.
    """
    try:
        with Path(path).open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a .npz or .npy file of numbers") from error
    if isinstance(arrays, dict):
        # np.savez stores a single positional array as arr_0.
        return {names[0]: arrays["arr_0"]} if list(arrays) == ["arr_0"] and len(names) == 1 else arrays
    if len(names) != 1:
        raise InputError(
            f"{path} holds one array, but the model's inputs are {', '.join(map(repr, names))}; use a .npz"
        )
    return {names[0]: arrays}


def get_requested_shape(name: str, type: TensorType, spec: InputSpec) -> list[int | None]:
    """Return the sizes of input `name` that its type or `spec` fixes, with None for each open size."""
    if name in spec.shapes:
        return list(spec.shapes[name])
    return [size if isinstance(size, int) else spec.dims.get(dims.get_symbol_name(size) or "") for size in type.shape]


def require_known_names(names: Mapping[str, Any], known: Mapping[str, Any], kind: str = "input") -> None:
    for name in names:
        if name not in known:
            raise InputError(f"the model has no {kind} {name!r}; it has {', '.join(map(repr, known)) or 'none'}")


def require_inputs(declared: Mapping[str, TensorType], provided_names: Container[str]) -> None:
    for name, type in declared.items():
        if name not in provided_names:
            raise InputError(f"input {name!r} is missing; expected {type}")


def convert_inputs(declared: Mapping[str, TensorType], provided_inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Convert inputs to the model's dtypes.

    Args:
        declared: The model's input types by name.
        provided_inputs: Array-like values for any subset of the declared inputs.

    Returns:
        Arrays by name, in declaration order. An array of the declared dtype is not copied.

    Raises:
        InputError: A name is unknown, or a value is ragged or out of range for the declared dtype.
    """
    if not isinstance(provided_inputs, Mapping):
        raise InputError(f"inputs must be a dict of arrays by name: {', '.join(map(repr, declared))}")
    require_known_names(provided_inputs, declared)
    return {
        name: convert_input(name, provided_inputs[name], type)
        for name, type in declared.items()
        if name in provided_inputs
    }


def convert_input(name: str, value: Any, type: TensorType) -> Array:
    if is_encoded_input(value) and (type.sequence_element or type.declared_dtype == STRING):
        return cast(Array, value)
    if type.sequence_element:
        convert = _convert_map if type.declared_dtype == MAP else _convert_sequence
        return convert(name, value, type.sequence_element)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"input {name!r} is not a rectangular array; expected {type}") from error
    if type.declared_dtype == STRING:
        return _convert_strings(name, array, type)
    expected_dtype = DTYPES[type.dtype]
    if array.dtype == expected_dtype:
        return array
    if array.dtype.kind in "biuf" or array.dtype.type.__module__ == "ml_dtypes":
        with np.errstate(all="ignore"):
            result = array.astype(expected_dtype)
        if expected_dtype.kind == "f":
            is_in_range = np.array_equal(np.isfinite(result), np.isfinite(array))
        else:
            is_in_range = np.array_equal(result, array)
        if is_in_range:
            return result
    dtype_name = "string" if array.dtype.kind in "SU" else array.dtype
    raise InputError(f"input {name!r} has {dtype_name} values that do not fit; expected {type}")


def _convert_strings(name: str, array: Array, type: TensorType) -> Array:
    """As in ONNX Runtime, the elements of an object array, such as a column from pandas, are converted with `str`."""
    if array.size and array.dtype.kind not in "OSUT":
        raise InputError(f"input {name!r} has values that are not strings; expected {type}")
    strings = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat]
    return encode_string_input(np.array(strings, object).reshape(array.shape))


def _convert_map(name: str, value: Any, value_type: TensorType) -> Array:
    is_map = isinstance(value, Mapping) and all(isinstance(key, str | int | np.integer) for key in value)
    if not is_map or (values := convert_input(name, list(value.values()), value_type)).ndim != 1:
        raise InputError(f"input {name!r} must be a dict from strings or integers to {value_type.dtype} scalars")
    return encode_sequence_input(dict(zip(value, values.tolist(), strict=True)))


def _convert_sequence(name: str, value: Any, element_type: TensorType) -> Array:
    """`value` is a list of tensors, or an array whose first axis is the sequence."""
    if not (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)):
        raise InputError(f"input {name!r} is not a list; expected a sequence of {element_type}")
    items = [convert_input(f"{name}[{index}]", item, element_type) for index, item in enumerate(value)]
    for index, item in enumerate(items if element_type.is_ranked else ()):
        pairs = zip(item.shape, element_type.shape, strict=False)
        if item.ndim != element_type.rank or any(isinstance(dim, int) and size != dim for size, dim in pairs):
            raise InputError(_format_shape_mismatch(f"{name}[{index}]", item.shape, element_type))
    return encode_sequence_input(items)


def infer_dims_from_shapes(declared: Mapping[str, TensorType], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Read the sizes of the dynamic dims from input shapes.

    Args:
        declared: The model's input types by name.
        shapes: Shapes by input name. Unknown and unranked inputs are ignored.

    Returns:
        Sizes by dim name.

    Raises:
        SharedNameError: One dim name has different sizes.
        InputError: A shape has the wrong rank, or a size outside its bounds.
    """
    dim_values: dict[str, int] = {}
    seen = set()
    for name, shape in shapes.items():
        type = declared.get(name)
        # A key-value cache is dozens of inputs of one shape.
        if type is None or not type.is_ranked or (type.shape, shape) in seen:
            continue
        seen.add((type.shape, shape))
        if len(shape) != type.rank:
            raise InputError(_format_shape_mismatch(name, shape, type))
        for size, expected_size in zip(shape, type.shape, strict=True):
            if isinstance(expected_size, int) and size == expected_size:
                continue
            symbol, (low, high) = dims.get_symbol_name(expected_size), dims.get_bounds(expected_size)
            if not low <= size <= high:
                bounds = f" with {symbol} in {dims.format_bounds(expected_size)}" if symbol else ""
                raise InputError(_format_shape_mismatch(name, shape, type) + bounds)
            if symbol and dim_values.setdefault(symbol, size) != size:
                raise SharedNameError(
                    f"{_format_shape_mismatch(name, shape, type)} with {symbol} = {dim_values[symbol]}"
                )
    return dim_values


def _format_shape_mismatch(name: str, shape: tuple[int, ...], type: TensorType) -> str:
    return f"input {name!r} has shape {dims.format_shape(shape)}; expected {dims.format_shape(type.shape)}"


def infer_symbol_values(declared: Mapping[str, TensorType], arrays: Mapping[str, Array]) -> dict[str, int]:
    """Return the values of the dynamic dims, and of the input elements that determine shapes."""
    values = infer_dims_from_shapes(declared, {name: array.shape for name, array in arrays.items()})
    for name, type in declared.items():
        if type.values is not None and name in arrays:
            values |= {str(symbol): int(value) for symbol, value in zip(type.values, arrays[name].flat, strict=True)}
    return values


def describe_unmet_requirement(graph: Graph, sizes: SymbolBindings, segment_index: int = 0) -> str | None:
    for node_id, requirement in graph.segments[segment_index].requirements:
        if not sizes(requirement.condition):
            symbols = sorted(dims.find_symbols(requirement.condition))
            inputs = [
                repr(name)
                for name, type in get_declared_inputs(graph).items()
                if any(dims.get_symbol_name(size) in symbols for size in (*type.shape, *(type.values or ())))
            ]
            assignments = ", ".join(f"{symbol} = {sizes.values.get(symbol, '?')}" for symbol in symbols)
            source = f"input {', '.join(inputs)}" if inputs else "the data"
            return f"{source} with {assignments} does not fit node {node_id}: {requirement.format_message(sizes)}"
    return None
