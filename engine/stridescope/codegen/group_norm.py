"""The two kernels of group normalization on a GPU. They share the macros in `channel_blocks.cl`."""

from dataclasses import dataclass
from typing import Any, override

from stridescope.codegen.kernel import KernelGenerator, select_lanes
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.writer import KernelWriter
from stridescope.ir import dims
from stridescope.ir.dims import Shape
from stridescope.ops.group_norm import ChannelMoments, get_part_size
from stridescope.target import Target

GROUP_SIZE = 256
_BLOCK_SIZE = 16
"""The channels of a work-group. In f16 they fill one 32-byte memory sector."""
_MIN_PART_SIZE, _MAX_UNROLLED_PART_SIZE = 64, 512
_MAX_PART_COUNT = 64
"""Every work-group of the second kernel reads the moments of all parts."""
_TYPICAL_POSITION_COUNT = 4096


def select_part_count(shape: Shape, target: Target) -> int:
    """Return how many parts of the positions give each compute unit about one work-group."""
    batch_size, channel_count = (size if isinstance(size, int) else 1 for size in shape[:2])
    position_count = count if isinstance(count := dims.product(shape[2:]), int) else _TYPICAL_POSITION_COUNT
    filling_count = target.units // max(batch_size * -(-channel_count // _BLOCK_SIZE), 1)
    part_count = max(filling_count, -(-position_count // _MAX_UNROLLED_PART_SIZE))
    return max(min(part_count, -(-position_count // _MIN_PART_SIZE), _MAX_PART_COUNT), 1)


def _get_part_count(spec: KernelSpec) -> int:
    moments = spec.result if isinstance(spec.op, ChannelMoments) else spec.inputs[1]
    return dims.estimate_size(moments.layout.shape[2])


@dataclass(frozen=True)
class ChannelBlockKernel(KernelGenerator):
    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        return f"A work-group takes {_BLOCK_SIZE} channels in one of {_get_part_count(spec)} parts of the positions."

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        x, part_count = writer.inputs[0], _get_part_count(writer.spec)
        lanes = select_lanes(1, x.shape[1], writer.target)
        vector_count = _BLOCK_SIZE // lanes.width
        return {
            "x": x,
            "lanes": lanes,
            "group_size": GROUP_SIZE,
            "block_size": _BLOCK_SIZE,
            "thread_count": GROUP_SIZE // vector_count,
            # Adjacent work-items read adjacent memory.
            "stride": vector_count if x.tensor.layout.inner_axis == 1 else 1,
            "part_count": part_count,
            "part_size": get_part_size(x.shape, part_count),
            "position_count": dims.product(x.shape[2:]),
        }
