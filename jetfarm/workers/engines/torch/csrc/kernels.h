/* Every kernel for one instruction set. The including file sets:
 *
 *     VARIANT         the name of the table to define
 *     LANES           floats in a vector
 *     WIDTH           vectors across a tile; TILE_ROWS x WIDTH sums and their operands must fit the registers
 *
 * and, as 1, whichever instructions may be used: AVX2, AVX512, VNNI, BFLOAT16_DOT or NEON_DOT.
 */
#include "vectors.h"

#include "sampling.h"

enum { PANEL = WIDTH * LANES, TASK_ROWS = 8, ROWS_BYTES = (LANES == 16 ? 400 : 280) * 1024 };

/* A turn of attention's sums is so short on AVX2 that its loop's own instructions count. */
enum { TURNS = LANES == 8 ? 8 : 1 };

/* Widening bfloat16 on the fly takes AVX-512's two ports from the sums, where AVX2 has others to spare. */
INLINE int widens_panels(const Op *op, int64_t tiles) { return LANES == 16 && op->format == NARROW && tiles > 8; }

#define CLEAR(sums, rows)                                                                                              \
    UNROLLED for (int i = 0; i < rows; i++) { UNROLLED for (int j = 0; j < WIDTH; j++) sums[i][j] = (vec){0}; }

/* Sums stay in registers only where the compiler knows how many there are. */
#define WITH_CONSTANT_ROWS(rows, function, ...)                                                                        \
    switch (rows) {                                                                                                    \
    case 1: function(1, __VA_ARGS__); break;                                                                           \
    case 2: function(2, __VA_ARGS__); break;                                                                           \
    case 3: function(3, __VA_ARGS__); break;                                                                           \
    case 4: function(4, __VA_ARGS__); break;                                                                           \
    case 5: function(5, __VA_ARGS__); break;                                                                           \
    default: function(6, __VA_ARGS__);                                                                                 \
    }

/* A task of a matrix product. While it runs it fetches from `ahead`, so many bytes further at each turn. */
typedef struct {
    vec sums[TILE_ROWS][WIDTH];
    const word *input, *weight;
    const float *scales;
    const char *ahead;
    int64_t words, blocks, ahead_step; /* `words` are between two rows of the input */
} Tile;

/* Many tiles share the cost of making a narrow panel float32. The sums are the same either way. */
static const word *widen_panel(Scratch *scratch, const word *panel, int64_t depth) {
    float *to = scratch->memory;
    for (int64_t k = 0; k < depth && scratch->widened != panel; k++, to += 2 * PANEL) {
        UNROLLED for (int j = 0; j < PANEL; j += LANES) {
            vec words = load(panel + k * PANEL + j);
            store(to + j, half_of(words, 0));
            store(to + PANEL + j, half_of(words, 1));
        }
    }
    scratch->widened = panel;
    return scratch->memory;
}

INLINE void fetch(const void *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)start + at, 0, 3);
}

INLINE int64_t padded_dim(const Step *step) { return (step->head_dim + 15) / 16 * 16; }

/* cap * tanh(score / cap). Near 0 the exponential form cancels, so a series serves there. */
INLINE void cap_scores(float *scores, int64_t count, float cap) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load(scores + i) * (1 / cap), z = x * x;
        vec series = x * (1.0f + z * (-1.0f / 3 + z * (2.0f / 15 + z * (-17.0f / 315 + z * (62.0f / 2835)))));
        vec grown = exp2_of(choose(x > 20.0f, splat(20), x) * (2 * LOG2_E), 0);
        store(scores + i, cap * choose(z < 0.09f, series, 1.0f - 2.0f / (grown + 1.0f)));
    }
}

INLINE float inverse_rms(const float *x, int64_t count, float epsilon) {
    vec squares = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vec v = load_upto(x + i, count - i, 0);
        squares += v * v;
    }
    return 1.0f / sqrtf(sum_of(squares) / count + epsilon);
}

/* A query or key head, normed and rotated where the model asks for it. */
INLINE void place_head(float *to, const float *from, const float *norm, const Op *op, const Step *step, int64_t row) {
    int64_t dim = step->head_dim, half = dim / 2;
    if (norm) {
        float scale = inverse_rms(from, dim, op->epsilon);
        for (int64_t d = 0; d < dim; d += LANES)
            store_upto(to + d, load_upto(from + d, dim - d, 0) * scale * load_upto(norm + d, dim - d, 0), dim - d);
        from = to;
    }
    if (!step->cos) {
        memmove(to, from, dim * sizeof(float));
        return;
    }
    for (int64_t d = 0; d < half; d += LANES) {
        int64_t left = half - d;
        vec cos = load_upto(step->cos + row * dim + d, left, 0), sin = load_upto(step->sin + row * dim + d, left, 0);
        vec x = load_upto(from + d, left, 0), y = load_upto(from + half + d, left, 0);
        store_upto(to + d, x * cos - y * sin, left);
        store_upto(to + half + d, y * cos + x * sin, left);
    }
}

#include "integers.h"
#include "sharing.h"

#define STORED float
#define PER_WORD 1
#define TYPED(name) name##_float32
#include "typed.h"

#define STORED uint16_t
#define PER_WORD 2
#define TYPED(name) name##_bfloat16
#include "typed.h"

static size_t scratch_bytes(const Op *op, const Step *step) {
    if (op->kind == ATTEND) return attention_bytes(step);
    if (op->kind == SELF_ATTEND) return self_attention_bytes(step);
    if (op->kind == QUANTISE) return rotated_inputs(op) * sizeof(float);
    return widens_panels(op, ceil_div(step->rows, TILE_ROWS)) ? op->inputs * PANEL * sizeof(float) : 0;
}

const Kernels VARIANT[2] = {
    {PANEL, scratch_bytes, count_float32, run_float32},
    {PANEL, scratch_bytes, count_bfloat16, run_bfloat16},
};
