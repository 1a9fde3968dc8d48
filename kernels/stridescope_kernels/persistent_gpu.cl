{# The persistent kernel for NVIDIA, whose PTX orders memory accesses between work-groups. Each compute unit has one
   work-group, in which several thread groups of a small kernel run side by side. Between steps, the first warp
   signals the finished chunk while the second reads the next row. A matmul loads its first weights before it waits
   for the earlier steps. #}
{% extends "persistent.cl" %}
{% block definitions %}
#define STEP_FUNCTION INLINE
#define barrier(flags) asm volatile("barrier.sync %0, %1;" : : "r"(GROUP_SIZE == {{ group_size }} ? 1 : 1 + get_local_id_x() / GROUP_SIZE), "n"(GROUP_SIZE) : "memory")
#define WORK_GROUP_BARRIER() asm volatile("barrier.sync 0;" : : : "memory")
// Volatile, or every step's index arithmetic would be hoisted out of the loop and raise the register pressure.
INLINE uint get_local_id_x() {
    uint item;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(item));
    return item;
}
INLINE void wait_for(global volatile int* counter, const int dependency_count) {
    int count;
    do {
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    } while (count < dependency_count);
}
typedef struct {
    global volatile int* done;
    int dependency_count, ticket;
    bool is_waiting;
} StepState;
// The next chunk is claimed only after the wait. By then every work-group holds a chunk, so the chunks of one step go
// to different work-groups.
INLINE void finish_wait(private StepState* state) {
    if (get_local_id_x() == 32) {
        state->ticket = atomic_inc(state->done + {{ line }});
    }
    state->is_waiting = false;
}
#undef WAIT_FOR_INPUTS
#undef ORDER_LOADS
#define WAIT_FOR_INPUTS() if (state->is_waiting) { if (virtual_local_id / 32 == 1) wait_for(state->done, state->dependency_count); barrier(0); finish_wait(state); }
// A load through a restrict pointer could otherwise move above the wait.
#define ORDER_LOADS(pointer) asm volatile("" : "+l"(pointer) : : "memory")
INLINE ulong nanoseconds() {
    ulong now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
{% endblock %}
{% block body %}
local float4 scratch[{{ local_bytes // 16 + 1 }}];
local long row[{{ ceil_divide(width, 32) * 32 }}];
local int ends[{{ max_step_count }}], dependency_counts[{{ max_step_count }}], group_ticket, group_step;
global uchar* local buffers[{{ slots }}];
const int local_id = get_local_id_x();
int ticket = local_id == 32 ? atomic_inc(arrived) : 0;
for (int step = local_id; step < steps; step += {{ group_size }}) {
    ends[step] = table[step * {{ width }} + END];
    dependency_counts[step] = table[step * {{ width }} + (is_timed ? FIRST : DEPENDENCY_COUNT)];
}
if (local_id == 0) {
    {% for slot in range(slots) %}
    buffers[{{ slot }}] = buffer{{ slot }};
    {% endfor %}
    group_step = 0;
}
if (is_timed && local_id == 32 && ticket == 0) {
    timestamps[0] = nanoseconds();
}
WORK_GROUP_BARRIER();
while (true) {
    if (local_id / 32 == 1) {
        asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(ticket));
        int step = group_step;
        while (step < steps && ticket >= ends[step]) {
            step++;
        }
        if (step < steps) {
            {% for word in range(0, width, 32) %}
            const long word{{ word }} = table[step * {{ width }} + min({{ word }} + local_id % 32, {{ width - 1 }})];
            {% endfor %}
            {% for word in range(0, width, 32) %}
            row[{{ word }} + local_id % 32] = word{{ word }};
            {% endfor %}
        }
        asm volatile("bar.warp.sync -1;" : : : "memory");
        if (local_id == 32) {
            group_ticket = ticket;
            group_step = step;
        }
    }
    WORK_GROUP_BARRIER();
    if (group_step == steps) {
        break;
    }
    StepState state = {done, dependency_counts[group_step], ticket, true};
    const uint chunk = group_ticket - row[FIRST], chunk_count = row[END] - row[FIRST];
    const uint groups = row[GROUPS], group_count_x = row[GROUP_COUNT_X], group_count_y = row[GROUP_COUNT_Y];
    {% if has_warpgroups %}
    // Each chunk starts to fetch its share of the next matmul's weights into the L2 cache.
    if (local_id == {{ group_size - 1 }} && chunk * row[PREFETCH_SHARE] < row[PREFETCH_BYTES]) {
        const long start = chunk * row[PREFETCH_SHARE];
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(buffers[row[PREFETCH_BUFFER]] + row[PREFETCH_START] + start), "r"((uint)min(row[PREFETCH_SHARE], row[PREFETCH_BYTES] - start)));
    }
    {% endif %}
    switch ((int)row[FUNCTION]) {
        {% for code in kernels %}
        {% set count = resident_counts[loop.index0] %}
        case {{ loop.index0 }}: {
            {% if not code.waits_for_inputs %}
            if (local_id / 32 == 1) {
                wait_for(done, state.dependency_count);
            }
            WORK_GROUP_BARRIER();
            finish_wait(&state);
            {% endif %}
            const uint thread_group = {{ 0 if code.group_size == group_size else "get_local_id_x() / %d" % code.group_size }};
            #pragma unroll 1
            for (uint group = thread_group * chunk_count + chunk; group < groups && thread_group < {{ count }}; group += {{ count }} * chunk_count) {
                {{ run(code, "get_local_id_x() %% %d" % code.group_size, "(local uchar*)scratch + thread_group * %d" % code.local_bytes) }}
                {% if code.local_bytes %}
                asm volatile("barrier.sync %0, {{ code.group_size }};" : : "r"(1 + thread_group) : "memory");
                {% endif %}
            }
            break;
        }
        {% endfor %}
    }
    ticket = local_id == 0 ? group_ticket : state.ticket;
    WORK_GROUP_BARRIER();
    if (local_id == 0) {
        asm volatile("red.release.gpu.global.add.s32 [%0], 1;" : : "l"(done) : "memory");
        if (is_timed) {
            timestamps[1 + ticket] = nanoseconds();
        }
    }
}
// Each work-group ends with one ticket beyond the last chunk. The holder of the highest one resets the counters.
if (local_id == 0 && group_ticket == ends[steps - 1] + get_num_groups(0) - 1) {
    wait_for(done, ends[steps - 1]);
    *done = 0;
    *arrived = 0;
}
{% endblock %}
