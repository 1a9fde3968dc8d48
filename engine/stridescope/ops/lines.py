"""Ops that process one axis sequentially: scans, top-k, scatters and recurrent layers."""

from dataclasses import dataclass
from typing import Literal, override

import numpy as np

from stridescope.errors import InputError, ShapeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.formula import FUNCTIONS
from stridescope.ir.op import Op
from stridescope.ir.types import Array, TensorType, require
from stridescope.ops.lookup import GatherElements, validate_indices
from stridescope.ops.summation import get_accumulator_dtype


@dataclass(frozen=True)
class Accumulate(Op):
    axis: int
    function: Literal["add", "mul"]
    exclusive: bool = False
    backwards: bool = False
    category = "pool"

    @property
    @override
    def title(self) -> str:
        return "CumSum" if self.function == "add" else "CumProd"

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        return x.with_shape(x.shape)

    @override
    def compute_reference(self, x: Array) -> Array:
        function = np.add if self.function == "add" else np.multiply
        lines = np.moveaxis(x, self.axis, 0)[:: -1 if self.backwards else 1]
        if self.exclusive:
            lines = np.concatenate([np.full_like(lines[:1], function.identity), lines[:-1]])
        totals = function.accumulate(lines, dtype=get_accumulator_dtype(x)).astype(x.dtype)
        return np.moveaxis(totals[:: -1 if self.backwards else 1], 0, self.axis)

    @override
    def count_flops(self, result: TensorType, x: TensorType) -> Dim:
        return x.element_count


@dataclass(frozen=True)
class Ranking(Op):
    """The indices of the top `count` elements, in order. Ties go to the lower index, and NaN is the largest value."""

    axis: int
    count: Dim
    largest: bool = True
    category = "lookup"
    supports_epilogue = False

    @property
    @override
    def title(self) -> str:
        return "TopK"

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        length = x.shape[self.axis]
        is_valid = dims.all_of([dims.less(-1, self.count), dims.less(self.count, length + 1)])
        require(is_valid, "k = {} is out of range for an axis of size {}", self.count, length)
        return TensorType("i64", (*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :]))

    @override
    def compute_reference(self, x: Array) -> Array:
        if self.largest:
            order = x.shape[self.axis] - 1 - np.flip(np.flip(x, self.axis).argsort(self.axis, "stable"), self.axis)
        else:
            order = x.argsort(self.axis, "stable")
        return order.take(np.arange(dims.estimate_size(self.count)), self.axis)


@dataclass(frozen=True)
class Scatter(Op):
    """The data, with each update stored at its index on `axis`, and at its own position on the other axes."""

    axis: int
    function: Literal["add", "mul", "max", "min"] | None = None
    """The reduction that combines an update with the existing element. None overwrites it."""
    copying: bool = False
    """Marks the first of its two launches."""
    category = "lookup"
    supports_epilogue = False

    @override
    def infer_type(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        GatherElements(self.axis).infer_type(x, indices)
        if updates.dtype != x.dtype or updates.rank != x.rank:
            raise ShapeError(f"updates {updates} do not match data {x}")
        is_same_shape = dims.all_of(map(dims.equal, indices.shape, updates.shape))
        require(is_same_shape, "indices {} and updates {} differ in shape", indices.shape, updates.shape)
        return x.with_shape(x.shape)

    @override
    def compute_reference(self, x: Array, indices: Array, updates: Array) -> Array:
        result, coordinates = x.copy(), list[Array](np.indices(indices.shape, sparse=True))
        coordinates[self.axis] = validate_indices(indices, x.shape[self.axis])
        if self.function:
            FUNCTIONS[self.function].reference.at(result, tuple(coordinates), updates)  # type: ignore[attr-defined]
        else:
            result[tuple(coordinates)] = updates
        return result

    @override
    def format_attributes(self) -> dict[str, str]:
        return {"axis": str(self.axis), "reduction": self.function or "none"}


GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}


@dataclass(frozen=True)
class Recurrent(Op):
    """One direction of a recurrent layer, with ONNX's gate order.

    The operands are the input projections [time, batch, gates], the recurrent weights [hidden, gates], the initial
    state [batch, state], the sequence lengths [batch], and a vector: an LSTM's peepholes, or the bias inside a GRU's
    reset gate. An LSTM's state is its hidden state followed by its cell. The result holds the state at each time step,
    zeros past the sequence length, and then the final state.
    """

    cell: str
    activations: tuple[str, ...]
    backwards: bool = False
    limit: float | None = None
    resets_after: bool = False
    """Whether a GRU's reset gate is applied after the recurrent matmul."""
    activation_parameters: tuple[tuple[float, ...], ...] | None = None
    """The further operands of each activation, if one has any."""
    couples_gates: bool = False
    """Whether an LSTM's forget gate is 1 minus its input gate."""
    category = "matrix"
    supports_epilogue = False

    @property
    @override
    def title(self) -> str:
        return self.cell

    @override
    def infer_type(
        self, gates: TensorType, weights: TensorType, state: TensorType, lengths: TensorType, vector: TensorType
    ) -> TensorType:
        hidden, (time, batch, _) = weights.shape[0], gates.shape
        gate_size, state_size = GATE_COUNTS[self.cell] * hidden, hidden * (1 + (self.cell == "LSTM"))
        actual = (gates.shape[2], *weights.shape[1:], *state.shape, *lengths.shape, *vector.shape)
        expected = (gate_size, gate_size, batch, state_size, batch, 3 * hidden if self.cell == "LSTM" else hidden)
        is_valid = dims.all_of(dims.equal(a, b) for a, b in zip(actual, expected, strict=True))
        require(is_valid, "the input {}, weights {} and state {} do not match", gates.shape, weights.shape, state.shape)
        return gates.with_shape((time + 1, batch, state_size))

    @override
    def compute_reference(self, gates: Array, weights: Array, state: Array, lengths: Array, vector: Array) -> Array:
        result = np.zeros((len(gates) + 1, *state.shape), gates.dtype)
        if (invalid_lengths := lengths[(lengths < 0) | (lengths > len(gates))]).size:
            raise InputError(f"sequence length {invalid_lengths[0]} is out of range for {len(gates)} time steps")
        for row, length in enumerate(lengths):
            current_state = state[row]
            for time in range(length)[:: -1 if self.backwards else 1]:
                result[time, row] = current_state = self._compute_step(gates[time, row], weights, current_state, vector)
            result[-1, row] = current_state
        return result

    def _compute_step(self, x: Array, weights: Array, state: Array, vector: Array) -> Array:
        def apply_activation(activation_index: int, sums: Array) -> Array:
            sums = sums if self.limit is None or activation_index == 2 else sums.clip(-self.limit, self.limit)
            parameters = self.activation_parameters[activation_index] if self.activation_parameters else ()
            return FUNCTIONS[self.activations[activation_index]].reference(sums, *parameters)

        size = len(weights)
        sums = state[:size] @ weights
        if self.cell == "RNN":
            return apply_activation(0, x + sums)
        if self.cell == "GRU":
            update, reset = np.split(apply_activation(0, (x + sums)[: 2 * size]), 2)
            recurrent_term = (
                reset * (sums[-size:] + vector) if self.resets_after else reset * state @ weights[:, -size:] + vector
            )
            return (1 - update) * apply_activation(1, x[-size:] + recurrent_term) + update * state
        (input_gate, output_gate, forget_gate, candidate), cell, peepholes = (
            np.split(x + sums, 4),
            state[size:],
            np.split(vector, 3),
        )
        input_gate = apply_activation(0, input_gate + peepholes[0] * cell)
        forget_gate = 1 - input_gate if self.couples_gates else apply_activation(0, forget_gate + peepholes[2] * cell)
        cell = forget_gate * cell + input_gate * apply_activation(1, candidate)
        return np.concatenate(
            [apply_activation(0, output_gate + peepholes[1] * cell) * apply_activation(2, cell), cell]
        )

    @override
    def count_flops(self, result: TensorType, gates: TensorType, weights: TensorType, *rest: TensorType) -> Dim:
        return 2 * gates.element_count * weights.shape[0]
