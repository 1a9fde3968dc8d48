"""A device that runs the kernels for NVIDIA tensor cores, with the PTX instructions written out as PTX defines them.

The emulations of a warp's instructions pass values through local memory between barriers, so all warps must run equally
many iterations. Asynchronous instructions complete at once.
"""

import re

from stridescope.runtime.opencl.device import OpenclDevice

EMULATION_SOURCE = """
float low(uint x) { return vload_half(0, (private half*)&x); }
float high(uint x) { return vload_half(1, (private half*)&x); }
float tf32(uint x) { return as_float(x & 0xffffe000); }
float4 bf16(uint2 x) { return as_float4((uint4)(x << 16, x & 0xffff0000)); }
uint pack_bf16x2(float a, float b) { return (as_uint(a) + 0x8000) & 0xffff0000 | (as_uint(b) + 0x8000) >> 16; }
float4 emulated(local uint* shared, int kind, uint2 upper, uint2 lower, uint2 right, float4 sum) {
    const int local_id = get_local_id(0), g = local_id % 32 / 4, t = local_id % 4;
    local uint2* warp = (local uint2*)shared + local_id / 32 * 96;
    warp[local_id % 32] = upper, warp[32 + local_id % 32] = lower, warp[64 + local_id % 32] = right;
    barrier(CLK_LOCAL_MEM_FENCE);
    float c[4] = {sum.x, sum.y, sum.z, sum.w};
    for (int i = 0; i < 4; i++) for (int j = 0; j < 4; j++) {
        const uint2 a = warp[i / 2 * 32 + 4 * g + j], b = warp[64 + 4 * (2 * t + i % 2) + j];
        c[i] += kind == 2 ? dot(bf16(a), bf16(b))
            : kind ? low(a.x) * low(b.x) + high(a.x) * high(b.x) + low(a.y) * low(b.y) + high(a.y) * high(b.y)
            : tf32(a.x) * tf32(b.x) + tf32(a.y) * tf32(b.y);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return vload4(0, c);
}
float exchanged(local uint* shared, float value, int bits) {
    shared[get_local_id(0)] = as_uint(value);
    barrier(CLK_LOCAL_MEM_FENCE);
    value = as_float(shared[get_local_id(0) ^ bits]);
    barrier(CLK_LOCAL_MEM_FENCE);
    return value;
}
uint pack_f16x2(float2 pair) { uint bits; vstore_half2(pair, 0, (private half*)&bits); return bits; }
float2 unpack_f16x2(uint bits) { return (float2)(low(bits), high(bits)); }
#define approximate_exp exp
void copy_async(local uint4* destination, global const void* source, bool is_inside) {
    *destination = is_inside ? *(global const uint4*)source : (uint4)0;
}
#define load_float_if(source, is_inside) ((is_inside) ? as_uint(*(source)) : 0)
#define load_half_if(source, is_inside) ((is_inside) ? (uint)*(global const ushort*)(source) : 0)
#define create_descriptor(pointer) ((ulong)(size_t)(pointer) / 16)
uint read_word(ulong descriptor, int row, int word) {
    const ulong unit = descriptor + 8 * row + word / 4;
    return ((local uint*)(size_t)(16 * (unit ^ unit / 8 % 8)))[word % 4];
}
void multiply_in_warpgroup(float* sums, int count, int kind, int accumulates, ulong lhs, ulong rhs) {
    const int lane = get_local_id(0) % 128;
    for (int index = 0; index < count; index++) {
        const int row = lane / 32 * 16 + lane % 32 / 4 + index / 2 % 2 * 8;
        const int column = index / 4 * 8 + lane % 4 * 2 + index % 2;
        float sum = accumulates ? sums[index] : 0;
        for (int word = 0; word < 8; word++) {
            const uint a = read_word(lhs, row, word), b = read_word(rhs, column, word);
            sum += kind == 2 ? dot(bf16((uint2)(a, 0)), bf16((uint2)(b, 0)))
                : kind ? low(a) * low(b) + high(a) * high(b) : tf32(a) * tf32(b);
        }
        sums[index] = sum;
    }
}
#define mma_tf32(a, b, c, d) emulated(warps, 0, a, b, c, d)
#define mma_f16(a, b, c, d) emulated(warps, 1, a, b, c, d)
#define mma_bf16(a, b, c, d) emulated(warps, 2, a, b, c, d)
#define mma_f32(a, b, c, d) split_product(warps, a, b, c, d)
#define shuffle_xor(value, bits) exchanged(warps, value, bits)
"""


EMULATED_FUNCTIONS = (
    r"mma_(?:tf32|f16|bf16)|shuffle_xor|\w*pack_b?f16x2|approximate_exp|copy_async|create_descriptor|load_\w+_if"
)
WARPGROUP_PRODUCT = r'asm volatile.*m64n(\d+)k\d+\.f32\.(\w+).*}, %\d+, %\d+, (\d).*"l"(\(.*\)), "l"(\(.*\))\);'


def emulate_product(match):
    columns, type_name, accumulates, lhs, rhs = match.groups()
    kind = ("tf32", "f16", "bf16").index(type_name)
    return f"multiply_in_warpgroup(sums, {columns} / 2, {kind}, {accumulates}, {lhs}, {rhs});"


class EmulatedDevice(OpenclDevice):
    def build_program(self, source):
        source = re.sub(rf"INLINE \w+ ({EMULATED_FUNCTIONS})\(.*?\n}}\n", "", source, flags=re.DOTALL)
        source = re.sub(WARPGROUP_PRODUCT, emulate_product, source)
        # The remaining instructions only prefetch, or order asynchronous ones.
        source = re.sub(r"asm volatile\(.*", "", source)
        source = source.replace("float4 mma_f32(", "float4 split_product(local uint* warps, ")
        source = source.replace(
            "\n) {\n", "\n) {\nlocal uint2 exchange[1536];\nlocal uint* warps = (local uint*)exchange;\n"
        )
        return super().build_program(EMULATION_SOURCE + source)
