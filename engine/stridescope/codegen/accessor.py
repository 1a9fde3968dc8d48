"""Generates every memory access of a kernel, as OpenCL C, from a layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stridescope.codegen.kernel_spec import TensorSpec
from stridescope.ir.dims import Dim, Shape, ceil_divide, maximum
from stridescope.ir.types import follows_index

STORAGE_TYPES = {
    "f16": "half", "f32": "float", "f64": "double", "i8": "char", "i16": "short", "i32": "int", "i64": "long",
    "u8": "uchar", "u16": "ushort", "u32": "uint", "u64": "ulong", "bool": "uchar",
}  # fmt: skip
Index = Sequence[str]


def get_c_type(dtype: str, width: int = 1) -> str:
    """Return the C type in which arithmetic on `dtype` is done. f16 is computed in float."""
    return ("float" if dtype == "f16" else STORAGE_TYPES[dtype]) + (str(width) if width > 1 else "")


class UnraveledIndex(str):
    """An index expression that was unraveled from `flat_index`, in which one step of it counts `weight`."""

    flat_index: str
    weight: Dim
    sibling_count: int
    """The number of indices that `flat_index` was unraveled into."""


@dataclass(frozen=True)
class Lanes:
    """A vector of consecutive indices on one axis."""

    width: int = 1
    axis: int | None = None
    """None if all lanes read the same element."""
    count: str = ""
    """A C expression for the number of active lanes, or empty if all are active. Inactive lanes read as 0."""
    is_aligned: bool = True
    """Whether the first index is a multiple of `width`."""

    def with_axis(self, axis: int | None) -> "Lanes":
        return replace(self, axis=axis)

    @property
    def active_count(self) -> str:
        return self.count or str(self.width)

    def offset_index(self, index: Index, lane: str) -> list[str]:
        return [f"({i} + {lane})" if axis == self.axis else i for axis, i in enumerate(index)]


SCALAR = Lanes()


@dataclass(frozen=True)
class Accessor:
    name: str
    tensor: TensorSpec
    format_size: Callable[[Dim], str]
    """Formats a size as a literal or as the name of a kernel argument."""
    format_stride: Callable[[int, Dim], str]
    """The same for an axis and its stride."""
    broadcast_shape: Shape | None = None
    """The shape that indices refer to, if the tensor is broadcast to it."""

    @property
    def shape(self) -> Shape:
        return self.tensor.layout.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def storage_type(self) -> str:
        return STORAGE_TYPES[self.tensor.dtype]

    def get_type(self, lanes: Lanes = SCALAR) -> str:
        return get_c_type(self.tensor.dtype, lanes.width)

    def broadcast_to(self, shape: Sequence[Dim]) -> "Accessor":
        return replace(self, broadcast_shape=tuple(shape))

    def with_pointer(self, name: str) -> "Accessor":
        """Return an accessor whose addresses are relative to the pointer variable `name`, of any alignment."""
        return replace(self, name=name, tensor=replace(self.tensor, alignment=1))

    def compute_max_offset(self, axis: int) -> Dim:
        """Return an upper bound on the magnitude of the term that the tensor's `axis` adds to an address."""
        layout = self.tensor.layout
        blocks = ceil_divide(layout.shape[axis], layout.format.get_block_size(axis)) + 1
        return blocks * maximum(layout.strides[axis], -layout.strides[axis]) + layout.format.block_element_count

    def _map_axis(self, axis: int) -> tuple[int, Dim]:
        """Return the tensor's axis for index position `axis`, and the condition under which it is not broadcast."""
        if self.broadcast_shape is None:
            return axis, 1
        tensor_axis = axis - len(self.broadcast_shape) + self.rank
        return tensor_axis, 0 if tensor_axis < 0 else follows_index(self.shape[tensor_axis], self.broadcast_shape[axis])

    def emit_axis_offset(self, axis: int, index: str) -> str:
        """Return the term that `index` on `axis` adds to the address."""
        layout = self.tensor.layout
        tensor_axis, follows = self._map_axis(axis)
        if tensor_axis < 0:
            return "0"
        stride, block = layout.strides[tensor_axis], layout.format.get_block_size(tensor_axis)
        if block == 1:
            return self._emit_product(index, stride * follows, tensor_axis)
        position = self._emit_product(index, follows)
        if (phase := layout.phase[tensor_axis]) != 0:
            position = f"({position} + {self.format_size(phase)})"
        if position == "0":
            return "0"
        # A halo makes positions negative, where division must still round down.
        halo_block_count = -(-layout.halo_lower[tensor_axis] // block)
        if halo_block_count:
            position = f"({position} + {halo_block_count * block})"
            block_index = f"({position} / {block} - {halo_block_count})"
        else:
            block_index = f"({position} / {block})"
        terms = [self._emit_product(block_index, stride, tensor_axis)]
        for divisor, count, inner_stride in layout.format.get_block_digits(tensor_axis):
            digit = f"({position} / {divisor} % {count})" if divisor > 1 else f"({position} % {count})"
            terms.append(self._emit_product(digit, inner_stride))
        return " + ".join(terms)

    def _emit_product(self, index: str, factor: Dim, axis: int | None = None) -> str:
        """`axis` is given if `factor` is its stride."""
        if factor == 0 or index == "0":
            return "0"
        if not (index.isalnum() or _is_parenthesized(index)):
            index = f"({index})"
        if factor == 1:
            return index
        return f"{index} * {self.format_size(factor) if axis is None else self.format_stride(axis, factor)}"

    def emit_address(self, index: Sequence[str | None]) -> str:
        """Return the offset of an element, in elements. Axes whose index is None are omitted."""
        terms = {axis: self.emit_axis_offset(axis, i) for axis, i in enumerate(index) if type(i) is str}
        for flat in dict.fromkeys(i.flat_index for i in index if isinstance(i, UnraveledIndex)):
            terms |= self._emit_unraveled_offsets(
                {a: i for a, i in enumerate(index) if isinstance(i, UnraveledIndex) and i.flat_index == flat}
            )
        return " + ".join(term for _, term in sorted(terms.items()) if term != "0") or "0"

    def _emit_unraveled_offsets(self, digits: dict[int, UnraveledIndex]) -> dict[int, str]:
        """Use the flat index directly for axes that are contiguous in memory, which avoids its divisions."""
        last = max(digits)
        strides = {axis: self.get_lane_stride(Lanes(2, axis, is_aligned=False)) for axis in digits}
        step = strides[last]
        is_complete = len(digits) == digits[last].sibling_count
        if step is not None and is_complete and all(strides[axis] == step * i.weight for axis, i in digits.items()):
            return {last: self._emit_product(digits[last].flat_index, step, self._map_axis(last)[0])}
        return {axis: self.emit_axis_offset(axis, i) for axis, i in digits.items()}

    def get_lane_stride(self, lanes: Lanes) -> Dim | None:
        """Return the distance between consecutive lanes, or None if it is not uniform."""
        tensor_axis, follows = (0, 0) if lanes.axis is None or lanes.width == 1 else self._map_axis(lanes.axis)
        layout = self.tensor.layout
        if follows == 0 or not (digits := layout.format.get_block_digits(tensor_axis)):
            return 0 if follows == 0 else layout.strides[tensor_axis] * follows
        _, count, inner = digits[0]
        is_within_block = lanes.is_aligned and count % lanes.width == 0 and layout.phase[tensor_axis] % lanes.width == 0
        return inner * follows if is_within_block else None

    def is_aligned(self, axis: int | None, width: int) -> bool:
        """Return whether `width` elements along `axis`, from a multiple of `width`, always form an aligned vector."""
        layout = self.tensor.layout
        if axis is None or self.get_lane_stride(Lanes(width, axis)) != 1 or self.tensor.alignment % width:
            return False
        tensor_axis = self._map_axis(axis)[0]
        strides = [
            layout.strides[a]
            for a in range(self.rank)
            if (a != tensor_axis or layout.format.blocks) and self.shape[a] != 1
        ]
        return all(stride % width == 0 for stride in strides)

    def _is_aligned_vector(self, lanes: Lanes) -> bool:
        """Return whether one instruction can load or store the vector. A GPU requires alignment for that."""
        return not lanes.count and lanes.is_aligned and self.is_aligned(lanes.axis, lanes.width)

    def _emit_lane_arguments(self, lanes: Lanes, stride: Dim) -> str:
        axis = -1 if lanes.axis is None else self._map_axis(lanes.axis)[0]
        return f"{self.format_stride(axis, stride) if axis >= 0 else self.format_size(stride)}, {lanes.active_count}"

    def emit_load(self, address: str, pointer: str = "") -> str:
        pointer = pointer or self.name
        return f"LOAD_HALF({pointer} + ({address}))" if self.tensor.dtype == "f16" else f"{pointer}[{address}]"

    def emit_element(self, index: Index) -> str:
        return self.emit_load(self.emit_address(index))

    def emit_read(self, name: str, index: Index, lanes: Lanes = SCALAR) -> str:
        """Return statements that declare the variable `name` with the value at `index`."""
        stride, width = self.get_lane_stride(lanes), lanes.width
        if width == 1 or stride == 0:
            return f"const {self.get_type(lanes)} {name} = {self.emit_element(index)};"
        if self._is_aligned_vector(lanes):
            type, pointer = self.get_type(lanes), f"{self.name} + ({self.emit_address(index)})"
            vector_load = (
                f"vloada_half{width}(0, {pointer})"
                if self.tensor.dtype == "f16"
                else f"*(global const {type}*)({pointer})"
            )
            return f"const {type} {name} = {vector_load};"
        if stride is not None and self.tensor.dtype == "f32":
            arguments = f"{self.name} + ({self.emit_address(index)}), {self._emit_lane_arguments(lanes, stride)}"
            return f"const {self.get_type(lanes)} {name} = load{width}({arguments});"
        if stride == 1 and self.tensor.dtype == "f16":
            arguments = f"{self.name} + ({self.emit_address(index)}), {lanes.active_count}"
            return f"const {self.get_type(lanes)} {name} = load_half{width}({arguments});"
        element = self.emit_element(lanes.offset_index(index, "lane"))
        lane_loop = (
            f"{self.get_type()} {name}_lanes[{width}];\n"
            f"for (int lane = 0; lane < {width}; lane++) {{\n"
            f"{name}_lanes[lane] = lane < {lanes.active_count} ? {element} : 0;\n}}\n"
        )
        if stride != 1:
            return f"{lane_loop}const {self.get_type(lanes)} {name} = vload{width}(0, {name}_lanes);"
        vector_load = f"{name} = vload{width}(0, {self.name} + ({self.emit_address(index)}));"
        partial_load = f"{lane_loop}{name} = vload{width}(0, {name}_lanes);"
        return f"{self.get_type(lanes)} {name};\n{_emit_by_lane_count(lanes, vector_load, partial_load)}"

    def emit_write(self, value: str, index: Index, lanes: Lanes = SCALAR) -> str:
        address = self.emit_address(index)
        if lanes.width == 1:
            is_half = self.tensor.dtype == "f16"
            return (
                f"STORE_HALF({value}, {self.name} + ({address}));" if is_half else f"{self.name}[{address}] = {value};"
            )
        if self._is_aligned_vector(lanes):
            pointer, is_half = f"{self.name} + ({address})", self.tensor.dtype == "f16"
            return (
                f"vstorea_half{lanes.width}({value}, 0, {pointer});"
                if is_half
                else f"*(global {self.get_type(lanes)}*)({pointer}) = {value};"
            )
        if (stride := self.get_lane_stride(lanes)) is not None and self.tensor.dtype == "f32":
            arguments = f"{self.name} + ({address}), {self._emit_lane_arguments(lanes, stride)}"
            return f"store{lanes.width}({value}, {arguments});"
        if stride == 1 and self.tensor.dtype == "f16":
            return f"store_half{lanes.width}({value}, {self.name} + ({address}), {lanes.active_count});"
        lane_loop = emit_lane_loop(value, index, lanes, self.emit_write, self.get_type())
        if stride != 1:
            return lane_loop
        return _emit_by_lane_count(lanes, f"vstore{lanes.width}({value}, 0, {self.name} + ({address}));", lane_loop)


def _emit_by_lane_count(lanes: Lanes, full_statement: str, partial_statement: str) -> str:
    if not lanes.count:
        return full_statement
    return f"if ({lanes.count} >= {lanes.width}) {{\n{full_statement}\n}} else {{\n{partial_statement}\n}}"


def emit_lane_loop(
    value: str, index: Index, lanes: Lanes, emit_statement: Callable[[str, Index], str], type: str
) -> str:
    return (
        f"{{\n{type} lane_values[{lanes.width}];\nvstore{lanes.width}({value}, 0, lane_values);\n"
        f"for (int lane = 0; lane < min({lanes.active_count}, {lanes.width}); lane++) {{\n"
        f"{emit_statement('lane_values[lane]', lanes.offset_index(index, 'lane'))}\n}}\n}}"
    )


def _is_parenthesized(text: str) -> bool:
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return position == len(text) - 1
    return False
