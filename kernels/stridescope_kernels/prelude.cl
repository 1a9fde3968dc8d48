{# Macros and functions that all kernels of a program share. #}
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define INLINE static inline __attribute__((always_inline))
// Prefetches a cache line. An address outside any buffer is harmless.
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define PREFETCH(pointer) __builtin_prefetch((const void*)(size_t)(pointer), 0, 2)
// PoCL converts a single half in software, and the compiler has an instruction for it.
#define LOAD_HALF(pointer) __builtin_load_halff(pointer)
#define STORE_HALF(value, pointer) __builtin_store_halff(value, pointer)
#else
#define PREFETCH(pointer)
#define LOAD_HALF(pointer) vload_half(0, pointer)
#define STORE_HALF(value, pointer) vstore_half(value, 0, pointer)
#endif
#if defined(__clang__) && defined(__AVX__)
#define HAS_MASKED_MOVES
#endif
// Clobbers all vector registers. Otherwise the compiler hoists an epilogue's constants out of the tile loop, and
// spills the accumulators.
#if defined(__clang__) && defined(__x86_64__)
#define FREE_REGISTERS() __asm__ volatile("" : : : {% for n in range(32 if 16 in widths else 16) %}"xmm{{ n }}"{{ ", " if not loop.last }}{% endfor %})
#else
#define FREE_REGISTERS()
#endif
// Without this attribute, the compiler may split each 512-bit operation in two, at half the speed.
#if defined(__clang__) && defined(__x86_64__)
#define FULL_VECTOR_WIDTH __attribute__((min_vector_width({{ 32 * widths[-1] }})))
#else
#define FULL_VECTOR_WIDTH
#endif
// A persistent kernel for a GPU redefines these, to start a step while earlier steps are running.
#define WAIT_FOR_INPUTS()
#define ORDER_LOADS(pointer)
INLINE float round_to_half(const float x) {
    ushort bits;
    vstore_half(x, 0, (private half*)&bits);
    return vload_half(0, (private half*)&bits);
}
{% include "math.cl" %}

// A multiplier and a shift that give the exact quotient of any non-negative int by `divisor`.
INLINE uint2 compute_reciprocal(const uint divisor) {
    const uint shift = 63 - clz(divisor - 1);
    return (uint2)(((1UL << shift) + divisor - 1) / max(divisor, 1u), shift);
}
INLINE int divide_by_reciprocal(const uint dividend, const uint2 reciprocal) {
    return (ulong)dividend * reciprocal.x >> reciprocal.y;
}
{% for w in widths %}
{% macro emit_lane_mask() %}(int{{ w }})({{ range(w) | join(", ") }}) < count{% endmacro %}
// Loads `count` lanes that are `stride` elements apart. With constant arguments only one branch is compiled.
INLINE float{{ w }} load{{ w }}(global const float* source, const int stride, const int count) {
    if (count >= {{ w }}) {
        return stride == 1 ? vload{{ w }}(0, source) : (float{{ w }})({% for lane in range(w) %}source[{{ lane }} * stride]{{ ", " if not loop.last }}{% endfor %});
    }
#ifdef HAS_MASKED_MOVES
    if (stride == 1) {
        {% if w == 16 %}
        return (float16)(load8(source, 1, count), load8(source + 8, 1, count - 8));
        {% else %}
        return __builtin_ia32_maskloadps{{ "256" if w == 8 }}((void*)(size_t)source, {{ emit_lane_mask() }});
        {% endif %}
    }
#endif
    float lanes[{{ w }}] = {0};
    for (int lane = 0; lane < count; lane++) {
        lanes[lane] = source[lane * stride];
    }
    return vload{{ w }}(0, lanes);
}
INLINE void store{{ w }}(const float{{ w }} value, global float* destination, const int stride, const int count) {
    if (count >= {{ w }} && stride == 1) {
        vstore{{ w }}(value, 0, destination);
    } else if (stride == 1) {
        {% if w > 4 %}
        const int start = count >= {{ w // 2 }} ? {{ w // 2 }} : 0;
        if (start) {
            vstore{{ w // 2 }}(value.lo, 0, destination);
        }
        store{{ w // 2 }}(start ? value.hi : value.lo, destination + start, 1, (count - start) & {{ w // 2 - 1 }} & -(count > 0));
        {% else %}
        if (count >= 2) {
            vstore2(value.lo, 0, destination);
        }
        if (count > 0 && count & 1) {
            destination[count - 1] = count == 1 ? value.x : value.z;
        }
        {% endif %}
    } else {
        float lanes[{{ w }}];
        vstore{{ w }}(value, 0, lanes);
        for (int lane = 0; lane < min(count, {{ w }}); lane++) {
            destination[lane * stride] = lanes[lane];
        }
    }
}
INLINE float{{ w }} load_half{{ w }}(global const half* source, const int count) {
    if (count >= {{ w }}) {
        return vload_half{{ w }}(0, source);
    }
    ushort{{ w }} bits = 0;
    for (int lane = 0; lane < count; lane++) {
        const ushort element = ((global const ushort*)source)[lane];
        bits = (short{{ w }})({{ range(w) | join(", ") }}) == (short)lane ? (ushort{{ w }})element : bits;
    }
    return vloada_half{{ w }}(0, (private half*)&bits);
}
INLINE void store_half{{ w }}(const float{{ w }} value, global half* destination, const int count) {
    if (count >= {{ w }}) {
        vstore_half{{ w }}(value, 0, destination);
        return;
    }
    ushort bits[{{ w }}];
    vstore_half{{ w }}(value, 0, (private half*)bits);
    for (int lane = 0; lane < count; lane++) {
        ((global ushort*)destination)[lane] = bits[lane];
    }
}
{% endfor %}
{% if has_tensor_cores %}
#undef PREFETCH
#define PREFETCH(pointer) asm volatile("prefetch.global.L2 [%0];" : : "l"(pointer))
// A warp's 16x8 matmul. Work-item 4g + t supplies two words of the depth of rows g and g + 8 and of column g, and
// receives columns 2t and 2t + 1 of those rows.
{% for name, shape, type in (("mma_tf32", "m16n8k8", "tf32"), ("mma_f16", "m16n8k16", "f16"), ("mma_bf16", "m16n8k16", "bf16")) %}
INLINE float4 {{ name }}(const uint2 upper_rows, const uint2 lower_rows, const uint2 rhs, const float4 sum) {
    float a = sum.x, b = sum.y, c = sum.z, d = sum.w;
    asm volatile("mma.sync.aligned.{{ shape }}.row.col.f32.{{ type }}.{{ type }}.f32 {{ '{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}' }};"
        : "+f"(a), "+f"(b), "+f"(c), "+f"(d)
        : "r"(upper_rows.x), "r"(lower_rows.x), "r"(upper_rows.y), "r"(lower_rows.y), "r"(rhs.x), "r"(rhs.y));
    return (float4)(a, b, c, d);
}
{% endfor %}
INLINE uint pack_bf16x2(const float first, const float second) {
    uint packed;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(first), "f"(second));
    return packed;
}
INLINE uint pack_f16x2(const float2 pair) {
    uint packed;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(pair.y), "f"(pair.x));
    return packed;
}
INLINE float2 unpack_f16x2(const uint packed) {
    float low, high;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }" : "=f"(low), "=f"(high) : "r"(packed));
    return (float2)(low, high);
}
INLINE float4 unpack_f16x4(const uint2 packed) {
    return (float4)(unpack_f16x2(packed.x), unpack_f16x2(packed.y));
}
// Packs the low or the high f16 of each of four words.
INLINE uint2 select_halves(const uint a, const uint b, const uint c, const uint d, const bool is_high) {
    const uint2 first = (uint2)(a, c), second = (uint2)(b, d);
    return is_high ? first >> 16 | second & 0xffff0000 : first & 0xffff | second << 16;
}
// Flushes subnormal results to 0.
INLINE float approximate_exp(const float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * M_LOG2E_F));
    return power;
}
INLINE float2 approximate_exp_x2(const float2 x) {
    return (float2)(approximate_exp(x.x), approximate_exp(x.y));
}
INLINE float4 approximate_exp_x4(const float4 x) {
    return (float4)(approximate_exp_x2(x.lo), approximate_exp_x2(x.hi));
}
// One 8-byte access, however the driver implements the built-in functions.
INLINE float4 load_f16x4(global const half* source) {
    return unpack_f16x4(as_uint2(*(global const ulong*)source));
}
INLINE void store_f16x4(const float4 value, global half* destination) {
    *(global uint2*)destination = (uint2)(pack_f16x2(value.lo), pack_f16x2(value.hi));
}
#undef vloada_half4
#undef vstorea_half4
#define vloada_half4(offset, pointer) load_f16x4((pointer) + 4 * (offset))
#define vstorea_half4(value, offset, pointer) store_f16x4(value, (pointer) + 4 * (offset))
// Returns an element's bits, or 0. The compiler would branch around each such load, and so delay the next one.
{% for name, type in (("float", "b32"), ("half", "u16")) %}
INLINE uint load_{{ name }}_if(global const {{ name }}* source, const bool is_inside) {
    uint bits = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.{{ type }} %0, [%1]; }" : "+r"(bits) : "l"(source), "r"((uint)is_inside));
    return bits;
}
{% endfor %}
// TF32 keeps 11 significant bits. The residual is so small that bf16 suffices for its product with the other factor,
// and one bf16 matmul holds both correction terms. The result is within about 5e-7 of the f32 product.
INLINE uint2 round_to_tf32(const uint2 x) {
    return (x + 0x1000) & 0xffffe000;
}
INLINE uint2 get_tf32_residual(const uint2 bits) {
    return as_uint2(as_float2(bits) - as_float2(round_to_tf32(bits)));
}
// Converts the low half of each word to f32.
INLINE uint4 widen_f16x4(const uint4 words) {
    return as_uint4(unpack_f16x4(words.even | words.odd << 16));
}
INLINE uint2 pack_residuals(const uint2 bits, const bool is_residual_first) {
    const float2 x = as_float2(bits), residual = as_float2(get_tf32_residual(bits));
    return is_residual_first ? (uint2)(pack_bf16x2(residual.x, x.x), pack_bf16x2(residual.y, x.y)) : (uint2)(pack_bf16x2(x.x, residual.x), pack_bf16x2(x.y, residual.y));
}
INLINE float4 mma_f32(const uint2 upper_rows, const uint2 lower_rows, const uint2 rhs, float4 sum) {
    sum = mma_bf16(pack_residuals(upper_rows, true), pack_residuals(lower_rows, true), pack_residuals(rhs, false), sum);
    return mma_tf32(round_to_tf32(upper_rows), round_to_tf32(lower_rows), round_to_tf32(rhs), sum);
}
// Returns `value` of the work-item whose lane index differs in `bits`.
INLINE float shuffle_xor(const float value, const int bits) {
    float other;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(value), "r"(bits));
    return other;
}
{% endif %}
{% if has_warpgroups %}
#define get_local_address(pointer) ((uint)(size_t)(pointer))
// Starts to copy 16 bytes, or to write zeros without reading `source`.
INLINE void copy_async(local uint4* destination, global const void* source, const bool is_inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(get_local_address(destination)), "l"(source), "r"(is_inside ? 16 : 0) : "memory");
}
#define COMMIT_COPIES() asm volatile("cp.async.commit_group;" : : : "memory")
#define WAIT_FOR_COPIES(pending_count) asm volatile("cp.async.wait_group " #pending_count ";" : : : "memory")
// Makes this work-item's stores to local memory visible to the warpgroup instructions after the next barrier. It also
// waits for all pending loads, so asynchronous copies, which are in place once they are awaited, do without it.
#define PUBLISH_STAGE() asm volatile("{{ HOPPER_MARKER }}fence.proxy.async.shared::cta;" : : : "memory")
// Describes rows of 128 bytes in the 128-byte swizzle, with 1024 bytes between groups of 8 rows. Adding n to the
// descriptor advances it by n units of 16 bytes.
INLINE ulong create_descriptor(local const uint4* first_unit) {
    return 0x4000004000010000UL | (get_local_address(first_unit) & 0x3ffff) >> 4;
}
INLINE void store_split(local uint4* destination, const int correction_offset, const float4 value, const bool is_lhs) {
    const uint4 bits = as_uint4(value);
    destination[0] = (uint4)(round_to_tf32(bits.lo), round_to_tf32(bits.hi));
    destination[correction_offset] = (uint4)(pack_residuals(bits.lo, is_lhs), pack_residuals(bits.hi, is_lhs));
}
{% endif %}
