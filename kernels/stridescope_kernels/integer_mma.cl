{# A warp's 16x8 matmul of 8-bit integers over a depth of 32, exact in 32 bits. Its fragments are those of `mma_f16`,
   with four elements in each word. #}
#ifndef INTEGER_MMA
#define INTEGER_MMA
{% for dtype, type in (("u8", "u8"), ("i8", "s8")) %}
INLINE int4 mma_{{ dtype }}(const uint2 upper_rows, const uint2 lower_rows, const uint2 rhs, const int4 sum) {
    int a = sum.x, b = sum.y, c = sum.z, d = sum.w;
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.{{ type }}.s8.s32 {{ '{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}' }};"
        : "+r"(a), "+r"(b), "+r"(c), "+r"(d)
        : "r"(upper_rows.x), "r"(lower_rows.x), "r"(upper_rows.y), "r"(lower_rows.y), "r"(rhs.x), "r"(rhs.y));
    return (int4)(a, b, c, d);
}
{% endfor %}
#endif
