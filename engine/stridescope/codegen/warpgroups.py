"""Tiles and depth addressing of the matmul that uses Hopper's warpgroup instructions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stridescope.codegen.contraction import Contraction
from stridescope.codegen.gemm import GemmProblem
from stridescope.codegen.persistent_kernel import MAX_WARPGROUP_LOCAL_BYTES
from stridescope.ir import dims
from stridescope.ir.formats import Format
from stridescope.ops.windows import Conv
from stridescope.target import Target

MAX_LOCAL_BYTES = 200 << 10
"""The largest local array of a standalone kernel."""
_UNIT_LOCAL_BYTES = 228 << 10
"""The local memory of a compute unit."""
_STAGE_BYTES = 128
"""Of each row and column."""
_ALIGNMENT_BYTES = 1024
_MAX_STAGE_COUNT = 12
_MAX_PERSISTENT_PRODUCTS = 7_000_000
"""Per tile. The neighbors of a longer kernel are mostly standalone too, so a persistent kernel would save nothing."""
_COLUMN_COUNTS = (8, 16, 24, 32, 40, 48, 64, 72, 80, 96, 128, 144, 192, 256)


class _Costs(NamedTuple):
    """Nanoseconds. `load` is per row or column of a stage, and `product` and both stores are per output."""

    load: float
    product: float
    stage: float
    memory_latency: float
    stage_fraction: float
    """The part of a stage's time that other work-groups cannot hide."""
    store: float
    store_latency: float
    wave: float
    step: float
    launch: float


_COSTS = {
    "f16": _Costs(1.6, 0.018, 80, 300, 0.3, 0.08, 0.1, 1200, 400, 3300),
    "f32": _Costs(1.7, 0.04, 250, 300, 0.3, 0.08, 0.1, 1200, 400, 3300),
}


class StagedTile(NamedTuple):
    rows: int
    columns: int
    stage_count: int
    """The stages that are in flight: in local memory for f16, and in registers for f32."""

    @property
    def template(self) -> str:
        return "gemm_warpgroup.cl"

    @property
    def slice_count(self) -> int:
        return 128 // self.rows

    @property
    def pitch(self) -> int:
        """The floats between rows of sums in local memory, which avoids bank conflicts."""
        return self.columns | 8

    def count_local_bytes(self, is_f32: bool) -> int:
        # f32 has two buffers, each with a TF32 part and a correction term.
        stage_bytes = (4 if is_f32 else self.stage_count) * (self.rows + self.columns) * _STAGE_BYTES
        return max(stage_bytes + _ALIGNMENT_BYTES, 128 * self.pitch * 4)

    def estimate_registers(self, is_f32: bool) -> int:
        loads = self.stage_count * 4 * (self.rows // 32 + -(-self.columns // 32))
        return (
            self.columns + loads + (90 if self.stage_count > 1 or self.columns > 64 else 40)
            if is_f32
            else self.columns // 2 + 56
        )

    def count_resident_groups(self, is_f32: bool) -> int:
        """Return how many work-groups of a standalone kernel share a compute unit."""
        fitting_count = _UNIT_LOCAL_BYTES // (self.count_local_bytes(is_f32) + _ALIGNMENT_BYTES)
        return max(min(fitting_count, 256 // self.estimate_registers(is_f32)), 1)

    def is_standalone(self, problem: GemmProblem, target: Target) -> bool:
        """With several waves, the work-groups that share a compute unit hide each other's first and last phase."""
        is_too_large = self.count_local_bytes(problem.dtype == "f32") > MAX_WARPGROUP_LOCAL_BYTES
        is_long = self.rows * self.columns * problem.depth * problem.tap_count > _MAX_PERSISTENT_PRODUCTS
        return is_too_large or is_long or problem.count_tiles(self.rows, self.columns) > target.units

    def estimate_time(self, problem: GemmProblem, stage_total: int, is_standalone: bool, target: Target) -> float:
        """Return nanoseconds. The coefficients were checked against times on an H200."""
        is_f32, area = problem.dtype == "f32", self.rows * self.columns
        per_unit = max(-(-problem.count_tiles(self.rows, self.columns) // target.units), 1)
        resident = self.count_resident_groups(is_f32) if is_standalone else 1
        waves = -(-per_unit // resident)
        costs = _COSTS[problem.dtype]
        stage_time = math.hypot((self.rows + self.columns) * costs.load, area * costs.product)
        stage_latency = costs.stage + costs.memory_latency / self.stage_count + costs.stage_fraction * stage_time
        compute_time = per_unit * (stage_total * stage_time + costs.store * area)
        latency = waves * (costs.wave + stage_total * stage_latency + costs.store_latency * area)
        return math.hypot(compute_time, latency) + (costs.launch if is_standalone else costs.step)


def list_staged_tiles(problem: GemmProblem, stage_total: int) -> Iterator[StagedTile]:
    is_f32 = problem.dtype == "f32"
    local_limits = (_UNIT_LOCAL_BYTES // 3, _UNIT_LOCAL_BYTES // 2, MAX_WARPGROUP_LOCAL_BYTES + 1024, MAX_LOCAL_BYTES)
    for rows in (64, 128):
        for columns in _COLUMN_COUNTS:
            stage_bytes = (rows + columns) * _STAGE_BYTES
            depths = (1, 2, 3, 4) if is_f32 else ((limit - 2048) // stage_bytes for limit in local_limits)
            for depth in sorted({min(depth, stage_total, _MAX_STAGE_COUNT) for depth in depths}):
                tile = StagedTile(rows, columns, depth)
                if (is_f32 or depth >= min(3, stage_total)) and tile.estimate_registers(is_f32) <= 250:
                    yield tile
            if columns >= problem.column_count:
                break


@dataclass(frozen=True)
class DepthUnits:
    """The summed elements of a contraction, as 16-byte units in the order of its packed weights."""

    gemm: Contraction
    vector: int
    """The elements of a unit."""
    is_gathered: bool
    """Whether the lhs may have any layout."""

    @property
    def has_vector_loads(self) -> bool:
        """Whether a unit of the lhs is one aligned vector, as it also is in the patches of a planar image."""
        op, lhs = self.gemm.writer.op, self.gemm.lhs
        if not (isinstance(op, Conv) and self._is_along_window and lhs.tensor.dtype == "f32"):
            return not self.is_gathered
        sizes = (op.window[-1], op.strides[-1], op.lower[-1], lhs.shape[-1])
        is_aligned = all(size % self.vector == 0 for size in sizes) and lhs.is_aligned(lhs.rank - 1, self.vector)
        return is_aligned and op.dilations[-1] == 1 and not lhs.tensor.layout.has_halo

    @property
    def _is_along_window(self) -> bool:
        """With few channels, a unit holds adjacent taps instead, so that less of it is padding."""
        depth, width = dims.estimate_size(self.gemm.depth), self.gemm.window[-1]
        return self.is_gathered and depth * -(-width // self.vector) <= width * -(-depth // self.vector) and width > 1

    @property
    def _units_per_block(self) -> int:
        return 1 if self.is_gathered else 4

    @property
    def _shape(self) -> tuple[int, ...]:
        depth, window = dims.estimate_size(self.gemm.depth), self.gemm.window
        *outer, inner = (depth, *window) if self._is_along_window else (self.gemm.tap_count, depth)
        return (*outer, -(-inner // (self.vector * self._units_per_block)) * self._units_per_block)

    @property
    def stage_count(self) -> int:
        return -(-math.prod(self._shape) // 8)

    @property
    def step_count(self) -> int:
        """Of a warp that loads its operands directly, four units at a time."""
        return -(-math.prod(self._shape) // 4)

    def get_weight_format(self) -> Format:
        return self.gemm.get_packed_format(8, self.vector * self._units_per_block, self._is_along_window)

    def emit_weight_offset(self, unit: str) -> str:
        """Return the distance of `unit` from the first unit of its column, in elements."""
        count = self._units_per_block
        return f"({unit} / {count} * {8 * count} + {unit} % {count}) * {self.vector}"

    def emit_is_stored(self, unit: str) -> str:
        """Return the condition under which `unit`, which is part of a stage, is not beyond the last unit."""
        count = math.prod(self._shape)
        return f"{unit} < {count}" if count % 8 else "true"

    def get_lhs_index(self, row: str, unit: str, lane: int = 0) -> tuple[list[str], str]:
        """Return the index of element `lane` of `unit`, and the condition under which it exists."""
        *outer, inner = self.gemm.writer.unravel_index(unit, self._shape)
        position = f"({inner} * {self.vector} + {lane})"
        if self._is_along_window:
            size = self.gemm.window[-1]
            index, is_inside = self.gemm.get_lhs_index("group", row, (*outer[1:], position), outer[0])
        else:
            size = dims.estimate_size(self.gemm.depth)
            index, is_inside = self.gemm.get_lhs_index("group", row, outer[0], position)
        is_padded = (self._shape[-1] - 1) * self.vector + lane >= size
        conditions = (self.emit_is_stored(unit), f"{position} < {size}" if is_padded else "", is_inside)
        return index, " && ".join(filter(None, conditions))
