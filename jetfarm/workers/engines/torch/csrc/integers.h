/* Products in integers. quantised.py packs the weights, and says why rows are rotated.
 *
 * A quantised row is    [a byte for each input][for each group, minus its sum][minus the row's sum][float scale]
 * An int8 panel is      [word of 4 inputs][PANEL], each weight plus 128
 * An int4 panel is      [block][8 words of 8 inputs, then a word of the two groups' bfloat16 scales][PANEL], each
 *                       weight plus 8, with a word's first four inputs in the low halves of its bytes
 *
 * Weights are unsigned because x86 multiplies unsigned by signed bytes; the sums take the offset out again. Every
 * variant computes the same integers.
 */

enum { INT4_BLOCK_WORDS = BLOCK / 8 + 1 };

INLINE int64_t rotated_inputs(const Op *op) { return ceil_div(op->inputs, BLOCK) * BLOCK; }
INLINE int64_t quantised_words(const Op *op) { return rotated_inputs(op) / 4 + rotated_inputs(op) / GROUP + 2; }

typedef union {
    uint32_t lanes[LANES];
    uvec all;
} Constant;

#if VNNI
/* In assembly, since gcc 12 copies the intrinsic's sums from register to register. */
INLINE uvec dot_quads(uvec sum, uvec weights, uvec inputs) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
}
#elif AVX2 || AVX512
#define IN_PAIRS 1 /* two products make a 16-bit sum, which the scaling of a row keeps from saturating */
INLINE uvec add_pairs(uvec pairs) {
    static const Constant ones = {{[0 ... LANES - 1] = 0x00010001}};
    __asm__("vpmaddwd %1, %0, %0" : "+v"(pairs) : "m"(ones.all)); /* from memory, to spare a register */
    return pairs;
}

INLINE uvec dot_bytes(uvec weights, uvec inputs) {
    uvec pairs;
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(weights), "v"(inputs));
    return pairs;
}

INLINE uvec dot_quads(uvec sum, uvec weights, uvec inputs) {
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(add_pairs(dot_bytes(weights, inputs))));
    return sum;
}
#elif NEON_DOT
#define SIGNED_WEIGHTS 1
INLINE uvec dot_quads(uvec sum, uvec weights, uvec inputs) {
    return (uvec)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
}
#else
INLINE uvec dot_quads(uvec sum, uvec weights, uvec inputs) {
    for (int at = 0; at < 32; at += 8) sum += (weights >> at & 255) * (uvec)((ivec)(inputs << (24 - at)) >> 24);
    return sum;
}
#endif

#ifndef SIGNED_WEIGHTS
#define SIGNED_WEIGHTS 0
#endif

/* A whole group of int4 products fits the 16-bit sums, which halves the work where there is no VNNI. */
#if IN_PAIRS
INLINE uvec open_group(uint32_t offset) { return (offset & 0xffff) + (uvec){0}; }
INLINE uvec close_group(uvec sum) { return add_pairs(sum); }
INLINE uvec dot_nibbles(uvec sum, uvec weights, uvec inputs) {
    __asm__("vpaddw %1, %0, %0" : "+v"(sum) : "v"(dot_bytes(weights, inputs)));
    return sum;
}
#else
INLINE uvec open_group(uint32_t offset) { return offset + (uvec){0}; }
INLINE uvec close_group(uvec sum) { return sum; }
INLINE uvec dot_nibbles(uvec sum, uvec weights, uvec inputs) { return dot_quads(sum, weights, inputs); }
#endif

INLINE uvec low_nibbles(uvec v) {
    static const Constant mask = {{[0 ... LANES - 1] = 0x0f0f0f0f}};
#if AVX2
    __asm__("vpand %1, %0, %0" : "+v"(v) : "m"(mask.all));
    return v;
#else
    return v & mask.all;
#endif
}

INLINE vec to_floats(uvec sum) { return __builtin_convertvector((ivec)sum, vec); }
INLINE float row_scale(const word *row, int64_t words) { return ((const float *)row)[words - 1]; }

INLINE void multiply_int8(const int rows, Tile *tile) {
    const word *input = tile->input, *weight = tile->weight;
    const char *ahead = tile->ahead;
    int64_t stride = tile->words, words = tile->blocks * (BLOCK / 4), ahead_step = tile->ahead_step;
    uvec totals[TILE_ROWS][WIDTH];
    UNROLLED for (int i = 0; i < rows; i++) {
        uint32_t offset = SIGNED_WEIGHTS ? 0 : 128 * input[(i + 1) * stride - 2];
        UNROLLED for (int j = 0; j < WIDTH; j++) totals[i][j] = offset + (uvec){0};
    }
    for (int64_t k = 0; k < words; k++, weight += PANEL, ahead += ahead_step) {
        uvec weights[WIDTH];
        UNROLLED for (int j = 0; j < WIDTH; j++)
            weights[j] = (uvec)load(weight + j * LANES) ^ (SIGNED_WEIGHTS ? 0x80808080 : 0);
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int i = 0; i < rows; i++) {
            uvec repeated = input[i * stride + k] + (uvec){0};
            UNROLLED for (int j = 0; j < WIDTH; j++) totals[i][j] = dot_quads(totals[i][j], weights[j], repeated);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        float scale = row_scale(input + i * stride, stride);
        UNROLLED for (int j = 0; j < WIDTH; j++)
            tile->sums[i][j] = to_floats(totals[i][j]) * load(tile->scales + j * LANES) * scale;
    }
}

INLINE void multiply_int4(const int rows, Tile *tile) {
    const word *input = tile->input, *offsets = input + tile->blocks * (BLOCK / 4);
    const char *ahead = tile->ahead;
    int64_t stride = tile->words, ahead_step = tile->ahead_step;
    vec sums[TILE_ROWS][WIDTH];
    CLEAR(sums, rows);
    for (int64_t group = 0; group < 2 * tile->blocks; group++) {
        int upper = group & 1;
        const word *block = tile->weight + (group >> 1) * INT4_BLOCK_WORDS * PANEL, *weight = block + 4 * upper * PANEL;
        uvec totals[TILE_ROWS][WIDTH];
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < WIDTH; j++) totals[i][j] = open_group(8 * offsets[i * stride + group]);
        }
        __builtin_prefetch(ahead, 0, 2);
        ahead += upper * ahead_step;
        _Pragma("GCC unroll 1") for (int k = 0; k < GROUP / 8; k++, weight += PANEL, input += 2, ahead += ahead_step) {
            __builtin_prefetch(ahead, 0, 2);
            UNROLLED for (int high = 0; high < 2; high++) {
                uvec weights[WIDTH];
                if (high && rows > 3) __asm__("" : "+r"(weight)); /* as for narrow weights */
                UNROLLED for (int j = 0; j < WIDTH; j++)
                    weights[j] = low_nibbles((uvec)load(weight + j * LANES) >> 4 * high);
                UNROLLED for (int i = 0; i < rows; i++) {
                    uvec repeated = input[i * stride + high] + (uvec){0};
                    UNROLLED for (int j = 0; j < WIDTH; j++)
                        totals[i][j] = dot_nibbles(totals[i][j], weights[j], repeated);
                }
            }
        }
        UNROLLED for (int j = 0; j < WIDTH; j++) {
            vec scale = (vec)((uvec)load(block + 8 * PANEL + j * LANES) << (16 - 16 * upper) & 0xffff0000);
            UNROLLED for (int i = 0; i < rows; i++) sums[i][j] += to_floats(close_group(totals[i][j])) * scale;
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        float scale = row_scale(tile->input + i * stride, stride);
        UNROLLED for (int j = 0; j < WIDTH; j++) tile->sums[i][j] = sums[i][j] * scale;
    }
}

APART void int8_tile(int rows, Tile *tile) { WITH_CONSTANT_ROWS(rows, multiply_int8, tile); }
APART void int4_tile(int rows, Tile *tile) { WITH_CONSTANT_ROWS(rows, multiply_int4, tile); }

/* Each lane takes the place of the one whose number differs by this bit. */
INLINE vec exchange(vec v, const int bit) {
#ifdef __clang__
    vec other;
    UNROLLED for (int i = 0; i < LANES; i++) other[i] = v[i ^ bit];
    return other;
#else
    return __builtin_shuffle(v, lane_numbers() ^ bit);
#endif
}

INLINE vec magnitude(vec v) { return (vec)((uvec)v & 0x7fffffff); }

/* Multiplies by `signs` and then by Hadamard's matrix. */
INLINE void rotate(vec block[BLOCK / LANES], const float *signs) {
    UNROLLED for (int i = 0; i < BLOCK / LANES; i++) {
        block[i] *= load(signs + i * LANES);
        UNROLLED for (int bit = 1; bit < LANES; bit *= 2)
            block[i] = exchange(block[i], bit) + block[i] * choose((lane_numbers() & bit) != 0, splat(-1), splat(1));
    }
    UNROLLED for (int bit = 1; bit < BLOCK / LANES; bit *= 2) {
        UNROLLED for (int i = 0; i < BLOCK / LANES; i++) {
            if (i & bit) continue;
            vec a = block[i], b = block[i + bit];
            block[i] = a + b, block[i + bit] = a - b;
        }
    }
}

typedef int8_t bytes __attribute__((vector_size(LANES)));

INLINE void store_bytes(void *to, ivec v) {
#if AVX2
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(halves, halves));
#else
    bytes narrow = __builtin_convertvector(v, bytes);
    memcpy(to, &narrow, sizeof narrow);
#endif
}

/* Scales the row so that no input, and no sum of a pair, is beyond 127. A NaN or an infinity goes into the scale. */
static void round_row(word *to, const float *rotated, int64_t count) {
    vec peaks = {0}, zeros = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load(rotated + i);
        peaks = larger(peaks, larger(magnitude(x), magnitude(x + exchange(x, 1))));
        zeros += x * 0.0f;
    }
    const float rounder = 12582912.0f; /* as in exp2_of */
    float peak = fmaxf(max_of(peaks), 1e-30f), inverse = 127 / peak;
    uint32_t total = 0;
    for (int64_t group = 0; group < count / GROUP; group++) {
        uvec sums = {0};
        UNROLLED for (int64_t i = 0; i < GROUP; i += LANES) {
            uvec whole = (uvec)(load(rotated + group * GROUP + i) * inverse + rounder) - (uvec)splat(rounder);
            store_bytes((char *)to + group * GROUP + i, (ivec)whole);
            sums -= whole;
        }
        UNROLLED for (int bit = 1; bit < LANES; bit *= 2) sums += (uvec)exchange((vec)sums, bit);
        total += to[count / 4 + group] = sums[0];
    }
    to[count / 4 + count / GROUP] = total;
    ((float *)to)[count / 4 + count / GROUP + 1] = peak / 127 + sum_of(zeros);
}
