"""Ops that read a neighborhood of each position."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args, override

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stridescope.errors import ShapeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.formula import FUNCTIONS
from stridescope.ir.op import Op
from stridescope.ir.types import Array, TensorType, require
from stridescope.ops.rows import get_identity_element
from stridescope.ops.summation import get_accumulator_dtype, is_long_dot_product, multiply_matrices

PoolKind = Literal["max", "average", "sum"]


@dataclass(frozen=True)
class SlidingWindowOp(Op):
    """A kernel that slides over the spatial axes. `window` is its shape, and `lower` and `upper` are the pads."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    lower: Shape
    upper: Shape

    @property
    def effective_kernel_shape(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.window, self.dilations, strict=True)]

    def compute_output_sizes(self, shape: Shape) -> Shape:
        """Return the output's spatial sizes for an input of `shape`."""
        per_axis_values = (self.window, self.strides, self.dilations, self.lower, self.upper)
        if len(shape) < 3 or any(len(values) != len(shape) - 2 for values in per_axis_values):
            raise ShapeError(
                f"kernel_shape {list(self.window)}, strides, dilations and pads do not match input rank {len(shape)}"
            )
        if (
            min(self.window + self.strides + self.dilations) < 1
            or min(map(dims.estimate_size, self.lower + self.upper)) < 0
        ):
            raise ShapeError(
                f"kernel_shape {list(self.window)}, strides {list(self.strides)} and dilations {list(self.dilations)} "
                f"must be positive, and pads {dims.format_shape(self.lower + self.upper)} at least 0"
            )
        output_sizes = tuple(self._compute_output_size(axis, size) for axis, size in enumerate(shape[2:]))
        is_valid = dims.all_of(dims.less(0, count) for count in output_sizes)
        require(is_valid, "kernel_shape {} is larger than the padded input of shape {}", self.window, shape)
        return output_sizes

    def _compute_output_size(self, axis: int, size: Dim) -> Dim:
        return (size + self.lower[axis] + self.upper[axis] - self.effective_kernel_shape[axis]) // self.strides[
            axis
        ] + 1

    def compute_overhang(self, shape: Shape) -> Shape:
        """Return how far the last window extends past the end of each spatial axis."""
        return tuple(
            dims.maximum(
                (self._compute_output_size(a, size) - 1) * self.strides[a]
                + self.effective_kernel_shape[a]
                - self.lower[a]
                - size,
                0,
            )
            for a, size in enumerate(shape[2:])
        )

    def _pad_input(self, x: Array, fill: Any) -> Array:
        pads = np.array([(0, 0), (0, 0), *zip(self.lower, self.compute_overhang(x.shape), strict=True)])
        return np.pad(x, pads, constant_values=fill) if pads.any() else x

    def iterate_taps(self, x: Array, fill: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Yield each kernel index, with the input element that it reads at every output position."""
        output_sizes = self.compute_output_sizes(x.shape)
        padded = self._pad_input(x, fill)
        for tap in itertools.product(*map(range, self.window)):
            per_axis_values = zip(tap, self.dilations, self.strides, output_sizes, strict=True)
            slices: Any = (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in per_axis_values))
            yield tap, padded[slices]


@dataclass(frozen=True)
class Conv(SlidingWindowOp):
    """Weights are [out, in, ...] or, with groups, [group, out, in, ...]."""

    category = "convolution"

    @override
    def infer_type(self, x: TensorType, weights: TensorType) -> TensorType:
        positions = self.compute_output_sizes(x.shape)
        if (
            weights.rank - x.rank not in (0, 1)
            or weights.shape[2 - x.rank :] != self.window
            or weights.dtype != x.dtype
        ):
            raise ShapeError(f"weights {weights} do not match input {x} and kernel_shape {list(self.window)}")
        groups, outputs, depth = self.get_channel_counts(weights.shape)
        require(
            dims.equal(x.shape[1], groups * depth),
            "the weights expect {} input channels, not {}",
            groups * depth,
            x.shape[1],
        )
        return x.with_shape((x.shape[0], groups * outputs, *positions))

    def get_channel_counts(self, weights: Shape) -> Shape:
        """Return the group count, and the output and input channels per group."""
        return (1, *weights[: -len(self.window)])[-3:]

    @override
    def compute_reference(self, x: Array, weights: Array) -> Array:
        groups, outputs, depth = channels = np.array(self.get_channel_counts(weights.shape))
        weights = weights.reshape((*channels, *self.window))
        positions: Any = self.compute_output_sizes(x.shape)
        dtype = get_accumulator_dtype(x) if is_long_dot_product(math.prod(self.window)) else x.dtype
        result = np.zeros((len(x), groups, outputs, math.prod(positions)), dtype)
        for tap, tap_inputs in self.iterate_taps(x, 0):
            tap_weights = np.ascontiguousarray(weights[(slice(None),) * 3 + tap])
            columns = tap_inputs.reshape(len(x), groups, depth, math.prod(positions))
            result += tap_weights * columns if depth == 1 else multiply_matrices(tap_weights, columns)
        return result.reshape(len(x), groups * outputs, *positions)

    @override
    def count_flops(self, result: TensorType, x: TensorType, weights: TensorType) -> Dim:
        return 2 * result.element_count * self.get_channel_counts(weights.shape)[2] * math.prod(self.window)


@dataclass(frozen=True)
class Pool(SlidingWindowOp):
    kind: PoolKind
    counts_padding: bool = False
    rounds_up: bool = False
    category = "pool"

    @property
    @override
    def title(self) -> str:
        return f"{self.kind.title()}Pool"

    @override
    def _compute_output_size(self, axis: int, size: Dim) -> Dim:
        if not self.rounds_up:
            return super()._compute_output_size(axis, size)
        stride, start = self.strides[axis], size + self.lower[axis]
        # A window may not start in the upper padding.
        count = dims.ceil_divide(start + self.upper[axis] - self.effective_kernel_shape[axis], stride) + 1
        return count - dims.less(start - 1, (count - 1) * stride)

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        if self.kind not in get_args(PoolKind):
            raise ShapeError(f"kind must be one of {', '.join(get_args(PoolKind))}, not {self.kind!r}")
        return x.with_shape((*x.shape[:2], *self.compute_output_sizes(x.shape)))

    @override
    def compute_reference(self, x: Array) -> Array:
        if self.kind == "max":
            return self._reduce_windows(x, np.maximum, get_identity_element("max", x.dtype), x.dtype)
        sums = self._reduce_windows(x, np.add, 0, get_accumulator_dtype(x))
        if self.kind == "sum":
            return sums
        counts = np.ones((), sums.dtype)
        for axis, positions in enumerate(np.array(self.compute_output_sizes(x.shape))):
            lower, upper, size = np.array([self.lower[axis], self.upper[axis], x.shape[axis + 2]])
            indices = np.add.outer(
                np.arange(positions) * self.strides[axis], np.arange(self.window[axis]) * self.dilations[axis]
            )
            is_counted = (
                indices < lower + size + upper if self.counts_padding else (indices >= lower) & (indices < lower + size)
            )
            counts = np.multiply.outer(counts, is_counted.sum(1).astype(sums.dtype))
        return FUNCTIONS["div"].reference(sums, counts)

    def _reduce_windows(self, x: Array, function: np.ufunc, fill: Any, dtype: np.dtype[Any]) -> Array:
        """Reduce one axis at a time, which costs the sum of the window's sizes and not their product."""
        result = self._pad_input(x, fill)
        for axis, count in enumerate(np.array(self.compute_output_sizes(x.shape))):
            windows = sliding_window_view(np.moveaxis(result, axis + 2, 0), self.effective_kernel_shape[axis], axis=0)
            windows = windows[:: self.strides[axis]][:count, ..., :: self.dilations[axis]]
            result = np.moveaxis(function.reduce(windows, -1, dtype), 0, axis + 2)
        return result

    @override
    def count_flops(self, result: TensorType, x: TensorType) -> Dim:
        return result.element_count * math.prod(self.window)


@dataclass(frozen=True)
class Pad(Op):
    """The second operand is the value that `constant` mode fills with."""

    lower: Shape
    upper: Shape
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    category = "lookup"

    @override
    def infer_type(self, x: TensorType, fill: TensorType) -> TensorType:
        shape = tuple(a + size + b for a, size, b in zip(self.lower, x.shape, self.upper, strict=True))
        require(dims.all_of(dims.less(-1, size) for size in shape), "padding {} gives the shape {}", x.shape, shape)
        if self.mode != "constant":
            has_edge = dims.any_of([dims.less(0, x.element_count), dims.equal(dims.product(shape), 0)])
            require(has_edge, "the empty shape {} has no edge to repeat", x.shape)
        return x.with_shape(shape)

    @override
    def compute_reference(self, x: Array, fill: Array) -> Array:
        amounts = np.array([self.lower, self.upper], np.int64).T
        options: Any = {"constant_values": fill.item()} if self.mode == "constant" else {}
        padded = np.pad(x, amounts.clip(0), self.mode, **options) if x.ndim else x
        crops = zip((-amounts).clip(0), padded.shape, strict=True)
        return padded[tuple(slice(lower, size - upper) for (lower, upper), size in crops)]


# In OpenCL C: the input coordinate of output index x, and the index nearest to a coordinate.
COORDINATES = {
    "asymmetric": "{x} / {scale}",
    "half_pixel": "({x} + 0.5f) / {scale} - 0.5f",
    "pytorch_half_pixel": "(({x} + 0.5f) / {scale} - 0.5f) * ({output_size} > 1)",
    "tf_half_pixel_for_nn": "({x} + 0.5f) / {scale}",
    "align_corners": "{x} * ({input_size} - 1) / ({output_size} - 1 + ({output_size} == 1))",
}
STANDARD_COORDINATES = tuple(COORDINATES)
"""The modes that ONNX and OpenVINO define."""
# TensorFlow multiplies by the step between samples, which can select another index than dividing by the scale.
COORDINATES |= {
    "asymmetric_by_step": "{x} * ({input_size} / {output_size})",
    "half_pixel_by_step": "({x} + 0.5f) * ({input_size} / {output_size})",
    "align_corners_by_step": "{x} * (({input_size} - 1) / ({output_size} - 1 + ({output_size} == 1)))",
}
ROUND_UP_THRESHOLDS = {"round_prefer_floor": 0.5 + 1e-6, "round_prefer_ceil": 0.5 - 1e-6}
"""A fraction above this rounds up. The tolerance is ONNX Runtime's: a tie computed in f32 can miss 0.5."""
ROUNDINGS = {
    "floor": "floor({x})",
    "ceil": "ceil({x})",
    **{mode: f"(floor({{x}}) + ({{x}} - floor({{x}}) > {limit:.6f}f))" for mode, limit in ROUND_UP_THRESHOLDS.items()},
    # OpenVINO has no such tolerance.
    "half_down": "(floor({x}) + ({x} - floor({x}) > 0.5f))",
    "half_up": "(floor({x}) + ({x} - floor({x}) >= 0.5f))",
}


@dataclass(frozen=True)
class Resize(Op):
    shape: Shape
    scales: tuple[float, ...] | None = None
    """If None, they are the ratios of the sizes."""
    mode: Literal["nearest", "linear"] = "nearest"
    coordinates: str = "asymmetric"
    rounding: str = "floor"
    category = "lookup"

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        for parameter, value, supported in (
            ("mode", self.mode, ("nearest", "linear")),
            ("coordinate mode", self.coordinates, COORDINATES),
            ("rounding", self.rounding, ROUNDINGS),
        ):
            if value not in supported:
                raise ShapeError(f"the {parameter} {value!r} is not supported")
        has_source = dims.any_of([dims.less(0, x.element_count), dims.equal(dims.product(self.shape), 0)])
        is_nonnegative = dims.all_of(dims.less(-1, size) for size in self.shape)
        is_valid = dims.all_of([has_source, is_nonnegative, int(len(self.shape) == x.rank)])
        require(is_valid, "shape {} cannot be resized to {}", x.shape, self.shape)
        return x.with_shape(self.shape)

    def find_resized_axes(self, shape: Shape) -> list[int]:
        return [a for a, size in enumerate(shape) if size != self.shape[a] or (self.scales and self.scales[a] != 1)]

    @override
    def compute_reference(self, x: Array) -> Array:
        for axis in self.find_resized_axes(x.shape):
            input_size, output_size = np.array([x.shape[axis], self.shape[axis]], np.float32)
            scale = np.float32(self.scales[axis]) if self.scales else output_size / input_size
            coordinates = _compute_coordinates(
                self.coordinates, np.arange(output_size, dtype=np.float32), scale, input_size, output_size
            )
            if self.mode == "nearest":
                x = x.take(_round_coordinates(self.rounding, coordinates).clip(0, input_size - 1).astype(int), axis)
                continue
            coordinates = coordinates.clip(0, input_size - 1)
            weight = (coordinates - np.floor(coordinates)).reshape([-1] + [1] * (x.ndim - axis - 1))
            lower_indices = coordinates.astype(int)
            x = x.take(lower_indices, axis) * (1 - weight) + x.take(lower_indices + 1, axis, mode="clip") * weight
        return x


def _compute_coordinates(mode: str, x: Array, scale: Any, input_size: Any, output_size: Any) -> Array:
    centered = (x + 0.5) / scale
    return {
        "asymmetric": x / scale,
        "half_pixel": centered - 0.5,
        "pytorch_half_pixel": (centered - 0.5) * (output_size > 1),
        "tf_half_pixel_for_nn": centered,
        "align_corners": x * (input_size - 1) / max(output_size - 1, 1),
        "asymmetric_by_step": x * (input_size / output_size),
        "half_pixel_by_step": (x + 0.5) * (input_size / output_size),
        "align_corners_by_step": x * ((input_size - 1) / max(output_size - 1, 1)),
    }[mode]


def _round_coordinates(mode: str, x: Array) -> Array:
    if mode in ROUND_UP_THRESHOLDS:
        return np.floor(x) + (x - np.floor(x) > ROUND_UP_THRESHOLDS[mode])
    if mode in ("half_down", "half_up"):
        return np.floor(x) + (np.greater if mode == "half_down" else np.greater_equal)(x - np.floor(x), 0.5)
    return np.floor(x) if mode == "floor" else np.ceil(x)
