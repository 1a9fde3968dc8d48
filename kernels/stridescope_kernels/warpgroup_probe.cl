{# Computes a 64 by 8 matmul of depth 64 from the end of the largest local array that any kernel declares, to check
   that the driver accepts the retargeted PTX and that the layouts are as expected. Requires one warpgroup. #}
{% import "warpgroup.cl" as warpgroup %}
kernel __attribute__((reqd_work_group_size(128, 1, 1)))
void probe(
    global const uint4* units, global float2* out
) {
    local uint4 storage[{{ local_bytes // 16 }}];
    local uint4* stage = storage + {{ local_bytes // 16 - 640 }} + (-get_local_address(storage) & 1023) / 16;
    const int local_id = get_local_id(0);
    for (int unit = local_id; unit < 576; unit += 128) {
        copy_async(stage + (unit ^ unit / 8 % 8), units + unit, true);
    }
    COMMIT_COPIES();
    WAIT_FOR_COPIES(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    float sums[4] = {0};
    {{ warpgroup.start_products() }}
    {% for offset in (0, 2, 4, 6) %}
    {{ warpgroup.emit_product("f16", 8, "create_descriptor(stage) + %d" % offset, "create_descriptor(stage + 512) + %d" % offset) }}
    {% endfor %}
    {{ warpgroup.commit_products() }}
    {{ warpgroup.wait_for_products(0, 8) }}
    out[local_id / 32 * 64 + local_id % 32] = (float2)(sums[0], sums[1]);
    out[local_id / 32 * 64 + local_id % 32 + 32] = (float2)(sums[2], sums[3]);
}
