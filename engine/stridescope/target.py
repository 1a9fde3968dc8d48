"""The device properties that the passes and the code generator depend on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

type IntegerInstructions = Literal["portable", "vpmaddubsw", "vpdpbusd", "mma.sync"]


@dataclass(frozen=True, eq=False)
class Tuning:
    tiles: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The fastest measured tile, by kernel name and problem size."""


_DEFAULT_TUNING = Tuning()


@dataclass(frozen=True)
class Target:
    kind: Literal["gpu", "cpu", "reference"]
    lanes: int = 1
    """The number of floats in a native vector."""
    units: int = 1
    """The number of compute units."""
    group_size: int = 256
    """The maximum work-group size, rounded down to a power of two."""
    has_tensor_cores: bool = False
    """NVIDIA tensor cores, from compute capability 8.0, which kernels use through inline PTX."""
    has_persistent_kernels: bool = False
    """Whether work-groups can wait for one another, so consecutive kernels can share a launch."""
    integer_instructions: IntegerInstructions = "portable"
    """How kernels multiply 8-bit integers: with x86 assembly, with inline PTX, or in standard OpenCL C."""
    compiler_count: int = 1
    """The number of processes that can compile a CPU's persistent kernels at once."""
    tuning: Tuning = _DEFAULT_TUNING
    has_warpgroups: bool = False
    """The warpgroup instructions and the large local memory of compute capability 9.0 (Hopper)."""
    local_bytes: int = 32 << 10
    """The local memory of a work-group. The default is OpenCL's minimum."""
    has_fp64: bool = True

    @property
    def is_gpu(self) -> bool:
        return self.kind == "gpu"

    @property
    def has_x86_assembly(self) -> bool:
        """Whether integer kernels may use inline assembly for AVX2."""
        return self.integer_instructions in ("vpmaddubsw", "vpdpbusd")

    @property
    def is_limited_to_avx2(self) -> bool:
        """Whether it multiplies integers with AVX2, for lack of both VNNI and AVX-512."""
        return self.integer_instructions == "vpmaddubsw" and self.lanes == 8

    @property
    def checks_built_kernels(self) -> bool:
        """Whether the driver's limits for each built kernel can replace it.

        A CPU's kernels have one work-item and no local memory. Those for NVIDIA's tensor cores are sized for that
        hardware, which allows more than its driver reports.
        """
        return self.is_gpu and not self.has_tensor_cores


def floor_to_power_of_two(size: int) -> int:
    return 1 << max(size.bit_length() - 1, 0)
