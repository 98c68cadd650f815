/* Every kernel for one instruction set. The including file sets:
 *
 *     VARIANT         the name of the table to define
 *     LANES           floats in a vector
 *     WIDTH           vectors across a tile; TILE_ROWS x WIDTH sums and their operands must fit the registers
 *     BFLOAT16_DOT    whether vdpbf16ps may be used
 */
#include "vectors.h"

#include "sampling.h"

enum { PANEL = WIDTH * LANES, TASK_ROWS = 8, BLOCK_BYTES = 400 * 1024 };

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

/* The pages that one tile of queries reads. */
typedef struct {
    const word *cache;
    const int32_t *table;
    int64_t pages, page_words, padded, stride;
} View;

INLINE int64_t padded_dim(const Step *step) { return (step->head_dim + 15) / 16 * 16; }

INLINE const word *key_vector(const View *view, uint64_t number) {
    return view->cache + view->table[number * LANES / PAGE_TOKENS] * view->page_words + number * LANES % PAGE_TOKENS;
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
        for (int64_t d = 0; d < dim; d++) to[d] = from[d] * scale * norm[d];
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

#define STORED float
#define PER_WORD 1
#define TYPED(name) name##_float32
#include "typed.h"

#define STORED uint16_t
#define PER_WORD 2
#define TYPED(name) name##_bfloat16
#include "typed.h"

const Kernels VARIANT[2] = {{PANEL, count_float32, run_float32}, {PANEL, count_bfloat16, run_bfloat16}};
