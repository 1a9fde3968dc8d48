"""The kernels that are tuned for speed, best first. Each op also has a general kernel."""

from stridescope.codegen.attention import FusedAttention
from stridescope.codegen.depthwise import CpuDepthwise, CpuIntegerDepthwise, Depthwise, GpuDepthwise
from stridescope.codegen.gemm import CpuGemm, GpuGemm
from stridescope.codegen.group_norm import ChannelBlockKernel
from stridescope.codegen.integer_gemm import CpuIntegerGemm, GpuIntegerGemm, TensorCoreIntegerGemm
from stridescope.codegen.integer_winograd import CpuIntegerWinograd
from stridescope.codegen.kernel import KernelGenerator
from stridescope.codegen.packed_weights import CpuPackedGemm, GpuPackedGemm
from stridescope.codegen.tensor_cores import GatheringGemm, TensorCoreGemm
from stridescope.codegen.winograd import WinogradKernel
from stridescope.ops.group_norm import ChannelMoments, GroupNorm
from stridescope.ops.products import Attention, MatMul, NormalizedMatMul
from stridescope.ops.quantized import IntegerConv, IntegerMatMul, PackedMatMul
from stridescope.ops.windows import Conv
from stridescope.ops.winograd import WinogradConv

NORMALIZING_KERNEL = TensorCoreGemm("matmul_matrix_units", "gemm_tensor_cores.cl", (MatMul, NormalizedMatMul))
TUNED_KERNELS: tuple[KernelGenerator, ...] = (
    WinogradKernel("conv_winograd_cpu", "winograd.cl", (WinogradConv,)),
    CpuDepthwise("conv_depthwise_cpu", "depthwise_cpu.cl", (Conv,)),
    GpuDepthwise("conv_depthwise_gpu", "depthwise_gpu.cl", (Conv,)),
    Depthwise("conv_depthwise", "depthwise.cl", (Conv,)),
    TensorCoreGemm("conv_matrix_units", "gemm_tensor_cores.cl", (Conv,)),
    GatheringGemm("conv_gathering_matrix_units", "gemm_tensor_cores.cl", (Conv,)),
    GpuGemm("conv_tiled_gpu", "gemm_gpu.cl", (Conv,)),
    CpuGemm("conv_blocked_cpu", "gemm_cpu.cl", (Conv,)),
    NORMALIZING_KERNEL,
    GatheringGemm("matmul_gathering_matrix_units", "gemm_tensor_cores.cl", (MatMul,)),
    GpuGemm("matmul_tiled_gpu", "gemm_gpu.cl", (MatMul,)),
    CpuGemm("matmul_blocked_cpu", "gemm_cpu.cl", (MatMul,)),
    CpuIntegerDepthwise("conv_integer_depthwise_cpu", "depthwise_cpu.cl", (IntegerConv,)),
    TensorCoreIntegerGemm("conv_integer_matrix_units", "gemm_tensor_cores.cl", (IntegerConv,)),
    GpuIntegerGemm("conv_integer_tiled_gpu", "gemm_gpu.cl", (IntegerConv,)),
    CpuIntegerWinograd("conv_integer_winograd_cpu", "integer_winograd_cpu.cl", (IntegerConv,)),
    CpuIntegerGemm("conv_integer_cpu", "integer_gemm_cpu.cl", (IntegerConv,)),
    TensorCoreIntegerGemm("matmul_integer_matrix_units", "gemm_tensor_cores.cl", (IntegerMatMul,)),
    GpuIntegerGemm("matmul_integer_tiled_gpu", "gemm_gpu.cl", (IntegerMatMul,)),
    CpuIntegerGemm("matmul_integer_cpu", "integer_gemm_cpu.cl", (IntegerMatMul,)),
    GpuPackedGemm("matmul_packed_tiled_gpu", "gemm_gpu.cl", (PackedMatMul,)),
    CpuPackedGemm("matmul_packed_cpu", "packed_gemm_cpu.cl", (PackedMatMul,)),
    FusedAttention("attention_matrix_units", "attention_tensor_cores.cl", (Attention,), "gpu", uses_tensor_cores=True),
    FusedAttention("attention_gpu", "attention_gpu.cl", (Attention,), "gpu"),
    FusedAttention("attention_cpu", "attention_cpu.cl", (Attention,), "cpu"),
    ChannelBlockKernel("channel_moments_gpu", "channel_moments.cl", (ChannelMoments,)),
    ChannelBlockKernel("group_norm_gpu", "group_normalize.cl", (GroupNorm,)),
)
