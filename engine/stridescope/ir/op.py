"""The base class of ops. Graphs depend on its traits only, and not on particular ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from stridescope.document import Category
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Expr
from stridescope.ir.formula import promote_to_f32
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPE_NAMES, DTYPES, Array, TensorType

if TYPE_CHECKING:
    from stridescope.ir.graph import Graph


def _is_static(value: Any) -> bool:
    return all(map(_is_static, value)) if isinstance(value, tuple) else not isinstance(value, Expr)


def _bind_value(value: Any, sizes: SymbolBindings) -> Any:
    return tuple(_bind_value(item, sizes) for item in value) if isinstance(value, tuple) else sizes(value)


@dataclass(frozen=True)
class Op:
    category: ClassVar[Category]
    is_foldable: ClassVar[bool] = True
    supports_epilogue: ClassVar[bool] = True
    """False if the kernel reads back what it stores."""
    is_quantized: ClassVar[bool] = False
    """Whether it computes on quantized operands. The kernels of its base class do not support it."""
    accumulator_dtype: ClassVar[str | None] = None
    """The dtype of its result, if an epilogue may convert that to any other before the store."""
    is_output: ClassVar[bool] = False
    needs_launch: ClassVar[bool] = True
    """False for inputs, outputs and constants, which only name a buffer."""
    runs_on_host: ClassVar[bool] = False
    nesting_change: ClassVar[int] = 0
    """1 for an op that opens the body of a branch or loop, and -1 for one that closes it."""

    @property
    def input_declaration(self) -> tuple[str, TensorType] | None:
        """The name and type of the graph input, if the op is one."""
        return None

    @property
    def defined_names(self) -> tuple[str, ...]:
        """The symbols that get their values when the op runs, and the label of the body that it opens."""
        return ()

    @property
    def subgraphs(self) -> "Mapping[str, Graph]":
        """The imported branches or loop body, by the file's name for each."""
        return {}

    @property
    def title(self) -> str:
        return type(self).__name__

    def infer_type(self, *inputs: Any) -> TensorType:
        """Return the result's type. A condition that depends on symbols is recorded with `require`.

        Raises:
            ShapeError: The input types are invalid for this op.
        """
        raise NotImplementedError

    def compute_reference(self, *inputs: Any) -> Array:
        """Compute the result with numpy. The op must be static."""
        raise NotImplementedError

    def compute_symbolic(self, *inputs: Any) -> Array | None:
        """Compute the result on object arrays of size expressions, or return None if the op cannot."""
        return None

    def count_flops(self, result: TensorType, *inputs: Any) -> Dim:
        return 0

    def count_read_bytes(self, byte_counts: Sequence[int], result_bytes: int, *shapes: tuple[int, ...]) -> int:
        """Return the bytes that a kernel reads of the operands, which have `byte_counts` and `shapes`."""
        return sum(byte_counts)

    def format_attributes(self) -> dict[str, str]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            name: dims.format_shape(value) if isinstance(value, tuple) else str(value)
            for name, value in values.items()
            if value is not None
        }

    @property
    def is_static(self) -> bool:
        return all(map(_is_static, vars(self).values()))

    def bind_symbols(self, sizes: SymbolBindings) -> Self:
        if self.is_static:
            return self
        return replace(self, **{name: _bind_value(value, sizes) for name, value in vars(self).items()})

    def evaluate(self, inputs: Sequence[Array]) -> Array:
        result = self.infer_type(*(TensorType(DTYPE_NAMES[array.dtype], array.shape) for array in inputs))
        with np.errstate(all="ignore"):
            return np.asarray(self.compute_reference(*map(promote_to_f32, inputs))).astype(
                DTYPES[result.dtype], copy=False
            )
