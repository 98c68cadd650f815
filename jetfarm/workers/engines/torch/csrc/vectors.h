/* Vectors of LANES floats, in the compilers' portable notation, and the maths on them. */

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline)) /* so that it has the registers to itself */
#define UNROLLED _Pragma("GCC unroll 16")
#define LOG2_E 1.44269504089f
#define LN_2 0.69314718056f

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));
typedef uint32_t word __attribute__((may_alias));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, vec v) { memcpy(to, &v, sizeof v); }

/* The "_upto" forms touch no more than `count` numbers, for the ends of rows. */
static __attribute__((noinline)) void copy_end(void *to, const void *from, int64_t bytes) {
    if (bytes > 0) memcpy(to, from, bytes);
}

INLINE vec load_upto(const float *from, int64_t count, float filler) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    vec end = splat(filler);
    copy_end(&end, from, count * 4);
    return end;
}

INLINE void store_upto(float *to, vec v, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(to, v);
    } else {
        vec end = v;
        copy_end(to, &end, count * 4);
    }
}

INLINE ivec lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)load(numbers);
}

#if AVX512
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE float sum_of(vec v) { return _mm512_reduce_add_ps(v); }
INLINE float max_of(vec v) { return _mm512_reduce_max_ps(v); }
#else
#if AVX2
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
#else
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
#endif

INLINE float sum_of(vec v) {
    float sum = 0;
    UNROLLED for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float max_of(vec v) {
    float max = v[0];
    UNROLLED for (int i = 1; i < LANES; i++) max = v[i] > max ? v[i] : max;
    return max;
}
#endif

/* 2^f for |f| <= 1/2, to within 3e-7, or to within 2e-4 if `rough`, which is ample for bfloat16. */
INLINE vec exp2_fraction(vec f, int rough) {
    if (rough) return 1.0f + f * (0.69328293f + f * (0.24221097f + f * 0.05500893f));
    vec high = 0.0555035711f + f * (0.00966636852f + f * 0.00133908634f);
    return 1.0f + f * (0.693147182f + f * (0.240223490f + f * high));
}

/* 2^x. NaN stays NaN, and what would be tiny is exactly 0: masked scores must vanish, and denormals are slow. */
INLINE vec exp2_of(vec x, int rough) {
#if AVX512
    vec whole = _mm512_roundscale_ps(x, 0);
    __mmask16 visible = _mm512_cmp_ps_mask(x, splat(-100), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(visible, exp2_fraction(x - whole, rough), whole);
#else
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
    x = -larger(splat(-126), -x);
    vec shifted = x + rounder;
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return choose(x < -100.0f, splat(0), exp2_fraction(x - (shifted - rounder), rough) * power);
#endif
}

/* x * Phi(x), to within 1e-7 and rounding. The polynomial is a minimax fit of log2 Phi(-a) for a from 0 to 6. */
INLINE vec gelu_of(vec x, int rough) {
    vec a = -larger(splat(-6), (vec)((uvec)x | 0x80000000));
    vec high = -0.05341211f + a * (0.00808072053f + a * (-0.000769220997f + a * 3.30929727e-05f));
    vec tail = exp2_of(-0.999993061f + a * (-1.1512017f + a * (-0.458770969f + a * high)), rough);
    return larger(splat(0), x) - a * tail;
}

/* The natural logarithm of positive, normal numbers. */
INLINE vec log_of(vec x) {
    ivec exponent = ((ivec)x - 0x3f3504f3) >> 23; /* leaves a mantissa between sqrt(1/2) and sqrt(2) */
    vec mantissa = (vec)((uvec)x - ((uvec)exponent << 23));
    vec s = (mantissa - 1.0f) / (mantissa + 1.0f), z = s * s;
    vec series = 2.0f + z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
    return __builtin_convertvector(exponent, vec) * LN_2 + s * series;
}

INLINE hvec to_bfloat16(vec v) {
#if BFLOAT16_DOT
    return (hvec)_mm512_cvtneps_pbh(v);
#else
    uvec bits = (uvec)v;
    return __builtin_convertvector((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, hvec);
#endif
}

INLINE vec from_bfloat16(hvec v) { return (vec)(__builtin_convertvector(v, uvec) << 16); }

/* One of the two bfloat16 in each word. */
INLINE vec half_of(vec words, int upper) { return (vec)(upper ? (uvec)words & 0xffff0000 : (uvec)words << 16); }

/* Writes bfloat16 to one half of each word, and leaves the other half alone: another thread may be writing it. */
INLINE void store_halves(word *to, vec v, int upper) {
    hvec narrow = to_bfloat16(v);
#if AVX512
    __m512i wide = _mm512_cvtepu16_epi32((__m256i)narrow);
    _mm512_mask_storeu_epi16(to, 0x55555555u << upper, upper ? _mm512_slli_epi32(wide, 16) : wide);
#else
    for (int i = 0; i < LANES; i++) ((uint16_t *)to)[2 * i + upper] = narrow[i];
#endif
}

/* In assembly on x86, where gcc otherwise moves the sums from register to register, and runs out of them. */
INLINE vec add_product(vec sum, vec a, vec b) {
#if AVX2 || AVX512
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

/* sum + a . b in each lane, where a lane holds two bfloat16. */
INLINE vec dot_pairs(vec sum, vec a, vec b) {
#if BFLOAT16_DOT
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum += half_of(a, 0) * half_of(b, 0);
    return sum + half_of(a, 1) * half_of(b, 1);
#endif
}
