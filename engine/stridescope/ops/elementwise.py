"""Element-wise arithmetic, with numpy's broadcasting."""

from dataclasses import dataclass
from typing import override

import numpy as np

from stridescope.ir.dims import Dim
from stridescope.ir.formula import FUNCTIONS, Formula, FormulaStep
from stridescope.ir.op import Op
from stridescope.ir.overflow import wrap_values
from stridescope.ir.types import Array, TensorType, broadcast_shapes

_SELECTIONS = ("identity", "where", "min", "max")
"""Functions that return one of their operands, and so cannot overflow."""


@dataclass(frozen=True)
class Elementwise(Op):
    formula: Formula
    category = "elementwise"

    @property
    @override
    def title(self) -> str:
        return self.formula.titles[0]

    @property
    def function(self) -> str | None:
        """The function's name, if the formula is a single function of the operands in order."""
        first = self.formula.steps[0]
        return (
            first.function
            if self.formula == Formula.from_function(first.function, self.formula.arity, first.dtype)
            else None
        )

    @override
    def infer_type(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.formula.dtype, broadcast_shapes(*(x.shape for x in inputs)))

    @override
    def compute_reference(self, *inputs: Array) -> Array:
        return self.formula.evaluate(inputs)

    @override
    def compute_symbolic(self, *inputs: Array) -> Array | None:
        steps = self.formula.steps
        if not all(FUNCTIONS[s.function].symbolic and s.dtype in ("i32", "i64", "bool") for s in steps):
            return None

        def compute(step: FormulaStep, args: list[Array | None]) -> Array | None:
            if any(arg is None for arg in args):
                return None
            function = FUNCTIONS[step.function].symbolic
            assert function is not None
            values = np.asarray(np.frompyfunc(function, len(args), 1)(*args), object)
            return values if step.function in _SELECTIONS else wrap_values(values, step.dtype)

        return self.formula.fold_steps(inputs, compute)

    @override
    def count_flops(self, result: TensorType, *inputs: TensorType) -> Dim:
        return result.element_count * len(self.formula.steps)

    @override
    def format_attributes(self) -> dict[str, str]:
        return {} if self.function else {"formula": str(self.formula)}
