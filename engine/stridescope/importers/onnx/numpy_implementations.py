"""numpy implementations of the host ops that `onnx.reference` lacks or computes incorrectly.

Each takes the node's inputs by position, with None for an omitted one, and its attributes as keyword arguments.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from stridescope.errors import InputError
from stridescope.ir.types import Array
from stridescope.ops.windows import Conv, Pool


def _convert_to_f64(*arrays: Array) -> list[Array]:
    return [array.astype(np.float64) for array in arrays]


def compute_batch_normalization(*inputs: Array, epsilon: float, momentum: float, training_mode: int) -> list[Array]:
    x, scale, bias, running_mean, running_variance = _convert_to_f64(*inputs)
    axes = (0, *range(2, x.ndim))
    mean, variance = (x.mean(axes), x.var(axes)) if training_mode else (running_mean, running_variance)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    y = (x - mean.reshape(shape)) * (scale / np.sqrt(variance + epsilon)).reshape(shape) + bias.reshape(shape)
    pairs = ((running_mean, mean), (running_variance, variance))
    return [y, *(running * momentum + current * (1 - momentum) for running, current in pairs)]


def compute_max_pool_indices(x: Array, pool: Pool, is_column_major: bool) -> list[Array]:
    """Return the maxima, and the flat index of the first occurrence of each."""
    maxima = pool.evaluate([x])
    order = (0, 1, *range(2, x.ndim)[:: -1 if is_column_major else 1])
    flat_indices = np.arange(x.size).reshape([x.shape[axis] for axis in order]).transpose(order)
    result = np.full(maxima.shape, -1)
    for (_, values), (_, indices) in zip(pool.iterate_taps(x, 0), pool.iterate_taps(flat_indices, -1), strict=True):
        result = np.where((result < 0) & ((values == maxima) | np.isnan(values)), indices, result)
    return [maxima, result]


def compute_float_qlinear_matmul(*inputs: Array) -> list[Array]:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = _convert_to_f64(*inputs)
    # A vector of parameters has one element for each row of `a` and of the result, or each column of `b`.
    a_scale, a_zero, y_scale, y_zero = (
        parameter[:, None] if parameter.ndim == 1 and parameter.size > 1 else parameter
        for parameter in (a_scale, a_zero, y_scale, y_zero)
    )
    scaled, dtype = ((a - a_zero) * a_scale) @ ((b - b_zero) * b_scale) / y_scale, inputs[-1].dtype
    return [onnx.numpy_helper.saturate_cast((np.rint(scaled) if dtype.kind in "iu" else scaled) + y_zero, dtype)]


def compute_dropout(
    x: Array, ratio: Array | None = None, training_mode: Array | None = None, *, seed: int | None = None
) -> list[Array]:
    probability = (0.5 if ratio is None else float(ratio.item())) if training_mode else 0.0
    if not 0 <= probability < 1:
        raise InputError(f"ratio {probability} is out of the range [0, 1)")
    mask = np.random.RandomState(seed and seed % 2**32).uniform(size=x.shape) >= probability
    return [(mask * x.astype(np.float64) / (1 - probability)).astype(x.dtype), mask]


def compute_stft(
    signal: Array, step: Array, window: Array | None = None, length: Array | None = None, *, onesided: int
) -> list[Array]:
    components = np.atleast_3d(signal).astype(np.float64)
    samples = components @ np.array([1, 1j])[: components.shape[-1]]
    frame_length = length.item() if length is not None else samples.shape[1] if window is None else len(window)
    if step.item() < 1 or (window is not None and len(window) != frame_length):
        raise InputError(f"frame_step {step.item()} must be positive, and the window have frame_length {frame_length}")
    frames = np.lib.stride_tricks.sliding_window_view(samples, frame_length, 1)[:, :: step.item()]
    spectra = np.fft.fft(frames if window is None else frames * window.astype(np.float64))
    spectra = spectra[..., : frame_length // 2 + 1] if onesided else spectra
    return [np.stack([spectra.real, spectra.imag], -1)]


def _interpolate_linearly(x: Array, coordinates: Array) -> Array:
    """Sample x[batch, group, channel, *space] at coordinates[batch, group, axis, point], with zeros outside."""
    space = x.shape[3:]
    pixels, lower = x.reshape(*x.shape[:3], math.prod(space)), np.floor(coordinates)
    result = np.zeros((*x.shape[:3], coordinates.shape[3]))
    for corner in itertools.product((0, 1), repeat=len(space)):
        indices = lower + np.array(corner)[:, None]
        is_inside = ((indices >= 0) & (indices < np.array(space)[:, None])).all(2, keepdims=True)
        flat_indices = np.ravel_multi_index(tuple(np.moveaxis(indices.astype(np.int64), 2, 0)), space, mode="clip")
        weights = (1 - np.abs(indices - coordinates)).prod(2, keepdims=True)
        result += np.where(is_inside, np.take_along_axis(pixels, flat_indices[:, :, None], 3) * weights, 0)
    return result


def compute_deformable_convolution(
    x: Array,
    weights: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
    dilations: tuple[int, ...] = (),
    pads: tuple[int, ...] = (),
) -> list[Array]:
    (batch_size, channel_count, *space), filter_shape, rank = x.shape, weights.shape[2:], x.ndim - 2
    pads = pads or (0,) * 2 * rank
    conv = Conv(filter_shape, strides or (1,) * rank, dilations or (1,) * rank, pads[:rank], pads[rank:])
    output_space: Any = conv.compute_output_sizes(x.shape)
    tap_count, point_count = math.prod(filter_shape), math.prod(output_space)
    expected_shape = (batch_size, offset_group * tap_count * rank, *output_space)
    if offsets.shape != expected_shape or kernel_shape not in ((), filter_shape):
        raise InputError(
            f"offset shape {list(offsets.shape)} must be {list(expected_shape)}, and kernel_shape {list(filter_shape)}"
        )
    x, weights, offsets = _convert_to_f64(x, weights, offsets)
    x = x.reshape(batch_size, offset_group, channel_count // offset_group, *space)
    offsets = offsets.reshape(batch_size, offset_group, tap_count, rank, point_count)
    weights = weights.reshape(group, len(weights) // group, channel_count // group, tap_count)
    origins = (np.indices(output_space).reshape(rank, -1).T * conv.strides - pads[:rank]).T
    result = np.zeros((batch_size, *weights.shape[:2], point_count))
    for tap_index, tap in enumerate(np.ndindex(filter_shape)):
        samples = _interpolate_linearly(
            x, origins + np.multiply(tap, conv.dilations)[:, None] + offsets[:, :, tap_index]
        )
        if mask is not None:
            samples *= mask.astype(np.float64).reshape(batch_size, offset_group, tap_count, 1, point_count)[
                :, :, tap_index
            ]
        result += weights[..., tap_index] @ samples.reshape(batch_size, group, channel_count // group, point_count)
    result = result.reshape(batch_size, group * weights.shape[1], *output_space)
    return [result if bias is None else result + bias.astype(np.float64).reshape(-1, *[1] * rank)]


def compute_adam(
    rate: Array,
    step: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> Sequence[Array]:
    """`tensors` has all parameters, then their gradients, first moments and second moments."""
    count, step_count, updates = len(tensors) // 4, step.item(), []
    correction = math.sqrt(1 - beta**step_count) / np.float64(1 - alpha**step_count) if step_count > 0 else 1
    for index in range(count):
        x, gradient, first_moment, second_moment = _convert_to_f64(*tensors[index::count])
        gradient += norm_coefficient * x
        first_moment = alpha * first_moment + (1 - alpha) * gradient
        second_moment = beta * second_moment + (1 - beta) * gradient**2
        x -= rate.item() * correction * first_moment / (np.sqrt(second_moment) + epsilon)
        updates.append(((1 - norm_coefficient_post) * x, first_moment, second_moment))
    return list(itertools.chain.from_iterable(zip(*updates, strict=True)))


def compute_max_roi_pool(x: Array, rois: Array, pooled_shape: Sequence[int], spatial_scale: float) -> list[Array]:
    """Each of `rois` is a batch index and the inclusive corners x1, y1, x2, y2. An empty bin gives 0."""
    result = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    scaled = rois[:, 1:].astype(np.float32) * np.float32(spatial_scale)
    corners = np.trunc(scaled.astype(np.float64) + np.copysign(0.5, scaled)).astype(np.int64)

    def compute_bins(first: int, last: int, bin_count: int, size: int) -> list[slice]:
        bin_size = np.float32(max(last - first + 1, 1)) / np.float32(bin_count)
        edges = np.arange(bin_count + 1, dtype=np.float32) * bin_size
        starts, stops = ((ends.astype(np.int64) + first).clip(0, size) for ends in (np.floor(edges), np.ceil(edges)))
        return list(map(slice, starts[:-1], stops[1:]))

    for pooled, batch_index, (left, top, right, bottom) in zip(result, rois[:, 0].astype(int), corners, strict=True):
        if not 0 <= batch_index < len(x):
            raise InputError(f"batch index {batch_index} is out of range for batch_size={len(x)}")
        column_bins = compute_bins(left, right, pooled_shape[1], x.shape[3])
        for row_index, rows in enumerate(compute_bins(top, bottom, pooled_shape[0], x.shape[2])):
            for column_index, columns in enumerate(column_bins):
                if (window := x[batch_index, :, rows, columns]).size:
                    pooled[:, row_index, column_index] = window.max((1, 2))
    return [result]


def sample_multinomial(logits: Array, dtype: int, sample_size: int, seed: float | None = None) -> list[Array]:
    """The index of the largest logit plus Gumbel noise has the softmax distribution. The caller casts to `dtype`."""
    rng = np.random.default_rng(None if seed is None else int(abs(seed)))
    return [np.stack([(row + rng.gumbel(size=(sample_size, len(row)))).argmax(1) for row in logits])]
