"""The ops at the boundary of a graph: inputs, outputs, constants and shape values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np

from stridescope.ir import dims
from stridescope.ir.op import Op
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array, TensorType
from stridescope.ir.weights import Weight


@dataclass(frozen=True)
class Input(Op):
    name: str
    type: TensorType
    fixed: Weight | None = None
    """Its value, in a plan that is specialized for that value."""
    is_optional: bool = False
    """Whether its declared type is an optional, which is empty if a run omits it."""
    category = "io"
    is_foldable = False
    needs_launch = False

    @property
    @override
    def input_declaration(self) -> tuple[str, TensorType]:
        return self.name, self.type

    @override
    def infer_type(self) -> TensorType:
        return self.type

    @override
    def format_attributes(self) -> dict[str, str]:
        fixed = {"compiled for": " ".join(str(self.fixed.load()).split())} if self.fixed else {}
        return {"declared": str(self.type)} | fixed


@dataclass(frozen=True)
class Output(Op):
    name: str
    category = "io"
    is_foldable = False
    is_output = True
    needs_launch = False

    @override
    def format_attributes(self) -> dict[str, str]:
        return {}


@dataclass(frozen=True)
class Constant(Op):
    weight: Weight
    category = "constant"
    needs_launch = False

    @override
    def infer_type(self) -> TensorType:
        return self.weight.type

    @override
    def evaluate(self, inputs: Sequence[Array]) -> Array:
        return self.weight.load()

    @override
    def format_attributes(self) -> dict[str, str]:
        is_small = self.weight.is_in_memory and dims.estimate_size(self.weight.type.element_count) <= 8
        return {"value": " ".join(str(self.weight.load()).split())} if is_small else {}


@dataclass(frozen=True)
class ShapeValue(Op):
    """A small integer tensor that the host computes from the input shapes."""

    type: TensorType
    category = "shape"

    @override
    def infer_type(self) -> TensorType:
        return self.type

    @property
    @override
    def is_static(self) -> bool:
        return dims.is_static(self.type.values or ())

    @override
    def bind_symbols(self, sizes: SymbolBindings) -> Self:
        return replace(self, type=replace(self.type, values=sizes.evaluate_shape(self.type.values or ())))

    @override
    def compute_reference(self) -> Array:
        return np.array(self.type.values, np.int64).reshape(self.type.shape)  # type: ignore[arg-type]

    @override
    def format_attributes(self) -> dict[str, str]:
        return {"value": dims.format_shape(self.type.values or ())}
