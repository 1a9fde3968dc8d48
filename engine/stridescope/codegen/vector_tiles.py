"""Tiles of the matmul with one row, as in decoding or in a squeeze-and-excitation block."""

from collections.abc import Iterator
from typing import NamedTuple

from stridescope.codegen.gemm import GemmProblem
from stridescope.codegen.persistent_kernel import MAX_WAVE_COUNT
from stridescope.target import Target

_SLICE_COUNT = 8
_MAX_PANEL_COUNT = 4
_MAX_VECTOR_COUNT = 26
"""The 16-byte vectors of both operands that a work-item holds in registers."""
_STEP_BYTES = 512
"""Of one panel."""
_BYTES_PER_NANOSECOND = 55
"""What a compute unit reads from the L2 cache."""
_WAVE_NANOSECONDS, _ITERATION_NANOSECONDS = 900, 500


class VectorTile(NamedTuple):
    panel_count: int
    """The panels of 8 columns that a work-group computes."""
    prefetch_depth: int
    """The steps of the depth that a warp holds in registers."""

    @property
    def template(self) -> str:
        return "gemm_vector.cl"

    @property
    def rows(self) -> int:
        return 1

    @property
    def columns(self) -> int:
        return 8 * self.panel_count

    @property
    def slice_count(self) -> int:
        return _SLICE_COUNT

    def estimate_time(self, problem: GemmProblem, step_count: int, target: Target) -> float:
        """Return nanoseconds. Only the first iteration's weights are loaded while the previous step runs."""
        wave_count = max(-(-problem.count_tiles(1, self.columns) // target.units), 1)
        iteration_count = -(-step_count // (_SLICE_COUNT * self.prefetch_depth))
        load_time = self.panel_count * step_count * _STEP_BYTES / _BYTES_PER_NANOSECOND
        latency = _WAVE_NANOSECONDS + _ITERATION_NANOSECONDS * (iteration_count - 1)
        # The work-groups of a standalone kernel share a compute unit, and hide each other's latency.
        return wave_count * (load_time + latency / (4 if wave_count > MAX_WAVE_COUNT else 1))


def list_vector_tiles(step_count: int) -> Iterator[VectorTile]:
    """Yield for each panel count the tile with the fewest iterations, which are equally long."""
    warp_step_count = max(-(-step_count // _SLICE_COUNT), 1)
    for panel_count in range(1, _MAX_PANEL_COUNT + 1):
        iteration_count = -(-warp_step_count // (_MAX_VECTOR_COUNT // (panel_count + 1)))
        yield VectorTile(panel_count, -(-warp_step_count // iteration_count))
