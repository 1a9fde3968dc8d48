{# The persistent kernel for PoCL on x86-64 Linux. Each core owns a contiguous range of a step's chunks, so that it
   reads much of what it wrote in the previous step. It then steals from the other cores' ranges. #}
{% extends "persistent.cl" %}
{% block definitions %}
#define STEP_FUNCTION static FULL_VECTOR_WIDTH __attribute__((noinline))
#define LOAD_ACQUIRE(counter) __atomic_load_n((volatile int*)(size_t)(counter), __ATOMIC_ACQUIRE)
// After a long spin, yield: the awaited thread may need this core. 24 is sched_yield on x86-64 Linux, and kernels
// cannot call libc.
static void wait_for(global volatile int* counter, const int dependency_count) {
    for (int spin_count = 0; LOAD_ACQUIRE(counter) < dependency_count; spin_count++) {
        long sched_yield = 24;
        if (spin_count < 256) {
            __asm__ volatile("pause");
        } else {
            __asm__ volatile("syscall" : "+a"(sched_yield) : : "rcx", "r11", "memory");
        }
    }
}
{% endblock %}
{% block body %}
global volatile int* departed = counters + {{ 2 * line }};
global uchar* const buffers[] = { {{ number_names("buffer", slots) | join(", ") }} };
const int thread_index = atomic_inc(arrived);
if (is_timed && thread_index == 0) {
    timestamps[0] = __builtin_readcyclecounter();
}
#pragma nounroll
for (int step = 0; step < steps && thread_index < {{ units }}; step++) {
    global const long* row = table + step * {{ width }};
    const int chunk_count = row[END] - row[FIRST], first = row[FIRST] / {{ units }}, end = row[END] / {{ units }};
    const uint group_count_x = row[GROUP_COUNT_X], group_count_y = row[GROUP_COUNT_Y];
    int finished_count = 0;
    wait_for(done, row[is_timed ? FIRST : DEPENDENCY_COUNT]);
    #pragma nounroll
    for (int attempt = 0; attempt < {{ units }}; attempt++) {
        const int owner = (thread_index + attempt) % {{ units }};
        global volatile int* next_chunk = counters + (3 + owner) * {{ line }};
        for (int next; (next = *next_chunk) < end;) {
            if (atomic_cmpxchg(next_chunk, next, next + 1) != next) {
                continue;
            }
            const int chunk = owner * (end - first) + next - first;
            const uint last = (chunk + 1) * row[GROUPS] / chunk_count;
            #pragma nounroll
            for (uint group = chunk * row[GROUPS] / chunk_count; group < last; group++) {
                switch (row[FUNCTION]) {
                    {% for code in kernels %}
                    case {{ loop.index0 }}:
                    {{ run(code, 0, 0) }}
                    break;
                    {% endfor %}
                }
            }
            finished_count++;
        }
    }
    if (finished_count) {
        __atomic_fetch_add((volatile int*)(size_t)done, finished_count, __ATOMIC_RELEASE);
        if (is_timed) {
            timestamps[1 + row[FIRST] + thread_index] = __builtin_readcyclecounter();
        }
    }
}
if (atomic_inc(departed) == get_num_groups(0) - 1) {
    for (int counter = 0; counter < {{ 3 + units }}; counter++) {
        counters[counter * {{ line }}] = 0;
    }
}
{% endblock %}
