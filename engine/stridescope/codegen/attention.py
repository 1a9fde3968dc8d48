"""The kernels for fused attention."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, override

from stridescope.codegen.kernel import KernelGenerator, estimate_tile_size, find_target_mismatch
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.persistent_kernel import LAUNCH_NANOSECONDS
from stridescope.codegen.writer import KernelWriter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ops.summation import is_long_dot_product
from stridescope.target import Target

_BLOCK_SIZE = 16
"""On tensor cores, the queries of a warp, and the keys of one iteration."""
SEGMENT_ITERATION_COUNT = 128
"""On tensor cores, the blocks of keys that a warp sums in registers before it adds them to its total."""


class AttentionTile(NamedTuple):
    query_warp_count: int
    key_warp_count: int
    staged_key_count: int = 0
    """The keys that are copied to local memory at once, or 0 if the warps read them from global memory."""

    @property
    def warp_count(self) -> int:
        return self.query_warp_count * self.key_warp_count


class PortableTile(NamedTuple):
    query_count: int
    threads_per_query: int
    key_count: int


def _select_portable_tile(depth: int, width: int, target: Target) -> PortableTile | None:
    """Return the largest tile of `attention_gpu.cl` within the target's limits, or None if none fits."""
    head_size = max(depth, width)
    max_key_count = 64 if head_size <= 64 else 32 if head_size <= 128 else 16
    for key_count in (max_key_count >> shift for shift in range(max_key_count.bit_length())):
        thread_count = min(key_count, 16, target.group_size)
        query_count = min(8, key_count, target.group_size // thread_count)
        # Each of the four arrays is aligned to 16 bytes.
        byte_count = 4 * (query_count * (depth + key_count + thread_count + 2) + key_count * (head_size + 1)) + 48
        if byte_count <= target.local_bytes:
            return PortableTile(query_count, thread_count, key_count)
    return None


def _get_packed_vector(writer: KernelWriter) -> int:
    """Return how many f16 elements of the queries, keys and values one load can read, or 0 if fewer than 4."""
    operands = list(zip(writer.operands, (1, 2, 1), strict=False))
    if any(operand.tensor.dtype != "f16" for operand, _ in operands):
        return 0
    return next((n for n in (8, 4) if all(operand.is_aligned(operand.rank - axis, n) for operand, axis in operands)), 0)


def _list_tiles(writer: KernelWriter, key_block_count: int, max_warp_count: int) -> Iterator[AttentionTile]:
    *_, depth, key_count = writer.operands[1].shape
    can_stage = (
        writer.target.has_warpgroups
        and _get_packed_vector(writer) == 8
        and depth % 32 == writer.output.shape[-1] % 32 == 0
        and isinstance(key_count, int)
        and not is_long_dot_product(key_count)
    )
    # One chunk or, as evenly as possible, several.
    chunk_counts = {-(-key_block_count // limit) for limit in (max_warp_count, 2 * max_warp_count) if can_stage}
    for query_warp_count in (1, 2, 4, 7, 8):
        for key_warp_count in range(1, min(key_block_count, max_warp_count // query_warp_count) + 1):
            yield AttentionTile(query_warp_count, key_warp_count)
            for chunk_count in sorted(chunk_counts):
                iteration_count = -(-key_block_count // (chunk_count * key_warp_count))
                yield AttentionTile(query_warp_count, key_warp_count, iteration_count * key_warp_count * _BLOCK_SIZE)


def _select_tile(writer: KernelWriter) -> tuple[AttentionTile, bool]:
    """Return the tensor-core tile with the least estimated time, and whether it is launched standalone."""
    *batch, rows, width = writer.output.shape
    *_, depth, key_count = writer.operands[1].shape
    head_size, units = dims.estimate_size(depth + width) // 2, writer.target.units
    max_warp_count = 8 if dims.estimate_size(width) <= 64 else 4
    key_block_count = max(-(-estimate_tile_size(key_count) // _BLOCK_SIZE), 1)
    if not (isinstance(rows, int) and dims.is_static(batch)):
        return AttentionTile(1, min(key_block_count, max_warp_count)), False
    head_count, query_block_count = dims.estimate_size(dims.product(batch)), max(-(-rows // _BLOCK_SIZE), 1)
    is_f16 = _get_packed_vector(writer) > 0

    def estimate_time(candidate: tuple[AttentionTile, bool]) -> float:
        """Return nanoseconds, from an iteration's share of a compute unit and its latency on an H200."""
        tile, is_standalone = candidate
        share, latency = (1.0, 8) if tile.staged_key_count else (1.4, 8) if is_f16 else (2.8, 22)
        resident_count = (16 if is_standalone and is_f16 else 8) // tile.warp_count
        staged_bytes, chunk_count = tile.staged_key_count * (4 * head_size + 80), 0
        if staged_bytes:
            resident_count = max(min(resident_count, (220_000 if is_standalone else 126_000) // staged_bytes), 1)
            chunk_count = -(-key_block_count * _BLOCK_SIZE // tile.staged_key_count)
        per_unit = -(-head_count * -(-query_block_count // tile.query_warp_count) // units)
        iteration_count = -(-key_block_count // tile.key_warp_count)
        compute_time = tile.warp_count * (iteration_count + 1) * share * (head_size + 32)
        wave_time = 1200 + iteration_count * latency * (head_size + 32) + 600 * chunk_count
        return LAUNCH_NANOSECONDS * is_standalone + math.hypot(
            per_unit * (compute_time + chunk_count * staged_bytes / 70), -(-per_unit // resident_count) * wave_time
        )

    tiles = _list_tiles(writer, key_block_count, max_warp_count)
    return min(((tile, is_standalone) for tile in tiles for is_standalone in (False, True)), key=estimate_time)


@dataclass(frozen=True)
class FusedAttention(KernelGenerator):
    kind: str
    uses_tensor_cores: bool = False

    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        depth, width = (dims.estimate_size(spec.inputs[k].layout.shape[-1]) for k in (0, 2))
        if self.uses_tensor_cores and target.has_tensor_cores and (depth % 4 or width % 4 or max(depth, width) > 128):
            return f"It requires head sizes up to 128, in multiples of 4, not {depth} and {width}."
        if target.kind == self.kind == "gpu" and not _select_portable_tile(depth, width, target):
            return f"Head sizes of {depth} and {width} do not fit {target.local_bytes:,} bytes of local memory."
        return find_target_mismatch(spec, target, self.kind, self.uses_tensor_cores)

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        return "The softmax is computed over one block of keys at a time, so the scores are never stored."

    @override
    def get_variants(self, spec: KernelSpec, target: Target) -> list[tuple[KernelSpec, Dim]]:
        head_sizes = (dims.estimate_size(spec.inputs[index].layout.shape[-1]) for index in (0, 2))
        is_portable = target.is_gpu and not self.uses_tensor_cores
        vector_width = 4 if self.uses_tensor_cores else target.lanes
        if is_portable or any(size % vector_width or not size for size in head_sizes):
            return super().get_variants(spec, target)
        is_single_query = dims.equal(spec.result.layout.shape[-2], 1)
        return [
            variant
            for variant in ((replace(spec, variant_row_counts=(1,)), is_single_query), (spec, 1 - is_single_query))
            if variant[1] != 0
        ]

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        *batch, rows, _ = writer.output.shape
        queries, keys, values, *mask = writer.operands
        width = dims.estimate_size(values.shape[-1])
        tile, is_standalone = _select_tile(writer) if self.uses_tensor_cores else (None, False)
        return {
            "batch": batch,
            "rows": rows,
            "is_single_query": bool(writer.spec.variant_row_counts),
            "count": keys.shape[-1],
            "depth": dims.estimate_size(queries.shape[-1]),
            "width": width,
            "tile": tile,
            "portable_tile": _select_portable_tile(dims.estimate_size(queries.shape[-1]), width, writer.target),
            "packed_vector": _get_packed_vector(writer),
            "is_standalone": is_standalone,
            "segment_iteration_count": SEGMENT_ITERATION_COUNT,
            "queries": queries.broadcast_to((*batch, *queries.shape[-2:])),
            "keys": keys.broadcast_to((*batch, *keys.shape[-2:])),
            "values": values.broadcast_to((*batch, *values.shape[-2:])),
            "mask": mask[0].broadcast_to((*batch, rows, keys.shape[-1])) if mask else None,
        }
