"""Extrapolating a decoder's kernel arguments. Binding each token's sizes in full would take longer than its run."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from stridescope.errors import StridescopeError
from stridescope.ir.affine import is_affine_between
from stridescope.ir.types import Array
from stridescope.runtime.binding import Binding
from stridescope.runtime.opencl.arguments import ArgumentTable, StepTable
from stridescope.runtime.opencl.memory import OpenclMemory

_RUN_COUNTS = (64, 16, 4)
_MAX_RETRY_DELAY = 64


def add_increments(binding: Binding, increments: Mapping[str, int], count: int = 1) -> dict[str, int]:
    return {name: size + count * increments[name] for name, size in binding.sizes.values.items()}


def resize_in_place(memory: OpenclMemory, binding: Binding, symbol_values: Mapping[str, int]) -> Binding | None:
    """Return `binding` with other sizes, or None if those are invalid or need other memory."""
    assert binding.binder is not None
    with suppress(StridescopeError):
        if (resized := binding.binder.resize_binding(binding, symbol_values)) and memory.has_room(resized, binding):
            return resized
    return None


class ArgumentExtrapolator:
    """Finds a range of runs over which the sizes are valid, and only the arguments change, by constant amounts."""

    def __init__(self, step_table: StepTable, memory: OpenclMemory) -> None:
        self._step_table, self._memory = step_table, memory
        self._increments: Mapping[str, int] = {}
        self._next_values: Mapping[str, int] | None = None
        """The symbol values from which the current range continues."""
        self._deltas: Array | None = None
        self._remaining_count = 0
        """The runs that are left in the range or, without `_deltas`, before the next search for one."""
        self._retry_delay = 1

    def get_deltas(self, binding: Binding, table: ArgumentTable, increments: Mapping[str, int]) -> Array | None:
        """Return what `increments` add to the arguments of `table`, which is bound to `binding`, or None if unknown."""
        is_continued = self._next_values == binding.sizes.values and self._increments == increments
        if not is_continued:
            # A search pays only if the increments repeat.
            self._deltas, self._remaining_count = None, 1
        elif not self._remaining_count:
            self._search_range(binding, table, increments)
        self._increments, self._next_values = increments, add_increments(binding, increments)
        self._remaining_count -= 1
        return self._deltas

    def invalidate(self) -> None:
        """Forget the range, because the tensors have moved."""
        self._deltas = None
        self._remaining_count = min(self._remaining_count, self._retry_delay)

    def _search_range(self, binding: Binding, table: ArgumentTable, increments: Mapping[str, int]) -> None:
        for count in _RUN_COUNTS:
            if (last := resize_in_place(self._memory, binding, add_increments(binding, increments, count))) is None:
                continue
            last_table = self._step_table.bind_arguments(last)
            has_same_grids = last_table.has_same_memory(table) and np.array_equal(
                last_table.group_counts, table.group_counts
            )
            if has_same_grids and is_affine_between(binding.sizes, last.sizes):
                deltas, remainders = np.divmod(last_table.arguments - table.arguments, count)
                if not remainders.any():
                    self._deltas, self._remaining_count, self._retry_delay = deltas, count, 1
                    return
        self._deltas, self._remaining_count = None, self._retry_delay
        self._retry_delay = min(2 * self._retry_delay, _MAX_RETRY_DELAY)
