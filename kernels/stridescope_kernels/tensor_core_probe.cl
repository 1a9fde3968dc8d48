{# Computes one matmul of each precision, to check that the driver accepts the inline PTX and that the fragment
   layout is as expected. Requires one warp. #}
kernel __attribute__((reqd_work_group_size(32, 1, 1)))
void probe(
    global const uint2* words, global float2* out
) {
    const int local_id = get_local_id(0);
    const float4 f32_result = mma_f32(words[local_id], words[32 + local_id], words[64 + local_id], 0);
    const float4 f16_result = mma_f16(words[96 + local_id], words[128 + local_id], words[160 + local_id], 0);
    out[local_id] = f32_result.lo;
    out[32 + local_id] = f32_result.hi;
    out[64 + (local_id ^ 1)] = (float2)(shuffle_xor(f16_result.x, 1), shuffle_xor(f16_result.y, 1));
    out[96 + local_id] = f16_result.hi;
}
