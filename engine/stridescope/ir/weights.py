"""Constant tensors that are read or computed only when their values are needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from stridescope.errors import ModelError
from stridescope.ir import dims
from stridescope.ir.types import DTYPE_NAMES, Array, TensorType

MAX_IN_MEMORY_ELEMENTS = 1 << 12
_MAX_GENERATED_ELEMENTS = 1 << 25
_MAX_STEP_COUNT = 200


@dataclass(frozen=True, eq=False)
class Weight:
    type: TensorType
    load: Callable[[], Array]
    is_in_memory: bool = False
    step_count: int = 0
    """The number of computations that each `load` performs."""
    max_source_size: int | None = None
    """For a computed weight, the element count of the largest stored tensor that it derives from."""
    encoding: tuple[str, int] | None = None
    """The name and the byte count of a stored form that `type` does not describe, such as nf4 or a sparse tensor."""

    @staticmethod
    def from_array(array: Array) -> "Weight":
        if array.dtype not in DTYPE_NAMES:
            raise ModelError(f"element type {array.dtype} is not supported")
        type = TensorType(DTYPE_NAMES[array.dtype], array.shape)
        if type.can_hold_values:
            type = TensorType(type.dtype, type.shape, tuple(map(int, array.flat)))
        return Weight(type, partial(np.asarray, array), is_in_memory=True)

    @staticmethod
    def from_sources(type: TensorType, compute: Callable[..., Array], *sources: "Weight") -> "Weight":
        def load() -> Array:
            return compute(*(source.load() for source in sources))

        is_small = isinstance(type.element_count, int) and type.element_count <= MAX_IN_MEMORY_ELEMENTS
        if is_small and all(source.is_in_memory for source in sources):
            return Weight.from_array(load())
        return Weight(
            type, load, False, 1 + sum(source.step_count for source in sources), _compute_max_source_size(sources)
        )

    @staticmethod
    def can_fold(type: TensorType, sources: Sequence["Weight"]) -> bool:
        """Return whether computing such a constant is affordable.

        A few bytes can describe one of unbounded size or cost.
        """
        step_count = sum(source.step_count for source in sources)
        return step_count < _MAX_STEP_COUNT and dims.estimate_size(
            type.element_count
        ) <= _MAX_GENERATED_ELEMENTS + 8 * _compute_max_source_size(sources)

    @property
    def scalar(self) -> float | None:
        """The value, if the weight has one element and is in memory."""
        return self.load().item() if self.is_in_memory and self.type.element_count == 1 else None


def _compute_max_source_size(sources: Sequence[Weight]) -> int:
    return max(
        (
            dims.estimate_size(source.type.element_count) if source.max_source_size is None else source.max_source_size
            for source in sources
        ),
        default=0,
    )
