"""The tensors of a TFLite file: their declarations, and weights that stay on disk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import onnx
import tflite

from stridescope.errors import ModelError
from stridescope.importers.lazy_weights import FileSignature, validate_tensor_type
from stridescope.importers.onnx.dtypes import count_stored_bytes, get_numpy_dtype, get_weight_decoder, make_tensor_type
from stridescope.importers.tflite.schema import (
    decode_text,
    format_float,
    get_enum_name,
    read_tables,
    read_union,
    read_vector,
)
from stridescope.ir import dims
from stridescope.ir.types import DTYPE_NAMES, DTYPES, Array, TensorType
from stridescope.ir.weights import Weight

_ONNX_TYPE_NAMES = {"FLOAT32": "FLOAT", "FLOAT64": "DOUBLE"}


@dataclass(frozen=True)
class Quantization:
    """A real value is `(level - zero_point) * scale`. Several scales apply along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int

    def __str__(self) -> str:
        low, high = format_float(min(self.scales)), format_float(max(self.scales))
        if len(self.scales) == 1:
            return f"scale {low}, zero point {self.zero_points[0]}"
        return f"{len(self.scales)} scales on axis {self.axis}, from {low} to {high}"


@dataclass(frozen=True)
class TensorDeclaration:
    name: str
    element_type: str
    """Its name in the schema."""
    shape: tuple[int, ...]
    """With -1 for a dynamic size."""
    quantization: Quantization | None
    has_custom_quantization: bool

    @classmethod
    def from_table(cls, tensor: tflite.Tensor, index: int) -> Self:
        element_type, parameters = get_enum_name("TensorType", tensor.Type()), tensor.Quantization()
        shape = read_vector(tensor, "ShapeSignature") or read_vector(tensor, "Shape")
        scales = read_vector(parameters, "Scale") if parameters and "INT" in element_type else ()
        quantization = None
        if any(scales):
            # Old converters give a bias the quantized dimension of its weights.
            axis = parameters.QuantizedDimension() if len(shape) > 1 else 0
            quantization = Quantization(scales, read_vector(parameters, "ZeroPoint") or (0,), axis)
        name = decode_text(tensor.Name()) or f"tensor_{index}"
        return cls(name, element_type, shape, quantization, bool(parameters and parameters.DetailsType()))

    def parse_element_type(self) -> TensorType:
        """Return the type of a scalar, or raise ModelError if the engine has none."""
        onnx_name = _ONNX_TYPE_NAMES.get(self.element_type, self.element_type)
        if onnx_name == "STRING" or onnx_name not in onnx.TensorProto.DataType.keys():  # noqa: SIM118
            raise ModelError(f"element type {self.element_type} is not supported")
        return make_tensor_type(onnx.TensorProto.DataType.Value(onnx_name))

    def parse_type(self) -> TensorType:
        if self.has_custom_quantization:
            raise ModelError(f"tensor {self.name!r} has blockwise or custom quantization, which is not supported")
        shape = tuple(
            dims.create_symbol(f"{self.name}:{axis}") if size == -1 else size for axis, size in enumerate(self.shape)
        )
        return validate_tensor_type(self.name, replace(self.parse_element_type(), shape=shape))


class WeightReader:
    """Creates weights for the buffers of a memory-mapped file, without reading the large ones."""

    def __init__(self, model: tflite.Model, file: FileSignature, content: Array) -> None:
        self._model, self._file, self._content = model, file, content

    def find_buffer_range(self, buffer_index: int) -> range:
        """Return the offsets of a buffer's bytes in the file. The range is empty if the buffer has no data."""
        if buffer_index >= max(self._model.BuffersLength(), 1):
            raise IndexError(buffer_index)
        if (buffer := self._model.Buffers(buffer_index)) is None:
            return range(0)
        # A file above 2 GB stores its buffers after the FlatBuffer. An offset of 1 is the converter's placeholder.
        if buffer.Offset() > 1:
            return range(buffer.Offset(), buffer.Offset() + buffer.Size())
        return self._locate_view(buffer.DataAsNumpy()) if buffer.DataLength() else range(0)

    def _locate_view(self, view: Array) -> range:
        start = view.ctypes.data - self._content.ctypes.data
        return range(start, start + view.nbytes)

    def read_weight(self, tensor: tflite.Tensor, declaration: TensorDeclaration) -> Weight:
        name, type = declaration.name, declaration.parse_type()
        byte_range = self.find_buffer_range(tensor.Buffer())
        if not type.is_static:
            raise ModelError(f"tensor {name!r} has the dynamic shape {list(declaration.shape)}, and no producer")
        if not byte_range and (tensor.IsVariable() or type.element_count == 0):
            zero = declaration.quantization.zero_points[0] if declaration.quantization else 0
            return Weight(type, partial(_fill_array, declaration.shape, zero, get_numpy_dtype(type)))
        if sparsity := tensor.Sparsity():
            return self._read_sparse_weight(name, type, byte_range, sparsity)
        stored_count, byte_count = byte_range.stop - byte_range.start, count_stored_bytes(type)
        if stored_count < byte_count:
            raise ModelError(f"tensor {name!r} has {stored_count} bytes, but {type} needs {byte_count}")
        return self._file.make_weight(name, type, byte_range[:byte_count], get_weight_decoder(type))

    def _read_sparse_weight(
        self, name: str, type: TensorType, byte_range: range, sparsity: tflite.SparsityParameters
    ) -> Weight:
        dense_sizes: list[int | None] = []
        sources = [self._file.make_raw_weight(name, byte_range)]
        for level in read_tables(sparsity, "DimMetadata"):
            is_dense = get_enum_name("DimensionType", level.Format()) == "DENSE"
            dense_sizes.append(level.DenseSize() if is_dense else None)
            for field in () if is_dense else ("ArraySegments", "ArrayIndices"):
                vector = read_union("SparseIndexVector", getattr(level, f"{field}Type")(), getattr(level, field)())
                if vector is None or vector.ValuesIsNone():
                    raise ModelError(f"sparse tensor {name!r} has a compressed axis without indices")
                view = vector.ValuesAsNumpy()
                index_type = TensorType(DTYPE_NAMES[view.dtype], view.shape)
                sources.append(self._file.make_weight(name, index_type, self._locate_view(view)))
        order, block_axes = read_vector(sparsity, "TraversalOrder"), read_vector(sparsity, "BlockMap")
        densify = partial(_densify_weight, name, type, order, block_axes, dense_sizes)
        byte_count = sum(count_stored_bytes(source.type) for source in sources)
        weight = Weight(type, lambda: densify(*(source.load() for source in sources)))
        return replace(weight, encoding=(f"sparse {type.declared_dtype or type.dtype}", byte_count))


def _fill_array(shape: tuple[int, ...], value: int, dtype: np.dtype[np.generic]) -> Array:
    return np.full(shape, np.array(value).astype(dtype))


def _densify_weight(
    name: str,
    type: TensorType,
    order: Sequence[int],
    block_axes: Sequence[int],
    dense_sizes: Sequence[int | None],
    data: Array,
    *index_arrays: Array,
) -> Array:
    """Expand a sparse tensor, in which each level of a tree is either dense or in CSR form.

    Args:
        order: The axis of each level. Axis `rank + k` is the position within a block of `block_axes[k]`.
        dense_sizes: The size of each level, or None for a compressed one.
        index_arrays: The segments and the indices of each compressed level.
    """
    shape, remaining_arrays = tuple(map(dims.estimate_size, type.shape)), iter(index_arrays)
    coordinates: dict[int, Array] = {}
    counts: Array
    entry_count = 1
    try:
        for axis, size in zip(order, dense_sizes, strict=True):
            if size is None:
                counts, indices = np.diff(next(remaining_arrays).astype(np.int64)), next(remaining_arrays)
            else:
                counts = np.full(entry_count, size)
            if counts.min(initial=0) < 0 or (entry_count := int(counts.sum())) > math.prod(shape):
                raise ValueError(entry_count)
            coordinates = {key: np.repeat(values, counts) for key, values in coordinates.items()}
            coordinates[axis] = indices.astype(np.int64) if size is None else np.arange(entry_count) % size
        for block_axis, axis in enumerate(block_axes, len(shape)):
            coordinates[axis] = coordinates[axis] * dense_sizes[order.index(block_axis)] + coordinates[block_axis]
        dense = np.zeros(shape, get_numpy_dtype(type))
        dense[tuple(coordinates[axis] for axis in range(len(shape)))] = data.view(dense.dtype)
    except (ValueError, LookupError, TypeError) as error:
        raise ModelError(f"the indices of sparse tensor {name!r} do not fit its values and its type, {type}") from error
    return dense.astype(DTYPES[type.dtype], copy=False)
