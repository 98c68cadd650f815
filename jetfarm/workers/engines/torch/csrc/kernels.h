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

/* The pages that one tile of queries reads, and those that the next tile adds to them. */
typedef struct {
    const word *cache;
    const int32_t *table;
    int64_t pages, page_words, padded, stride;
    const int32_t *coming;
    int64_t halves_coming, halves_fetched;
} View;

INLINE void fetch(const void *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)start + at, 0, 3);
}

/* Decoding is bound by memory, so each half of a page that a tile reads, it fetches one more during the sums: of the
 * next tile's pages while any are left, or else `otherwise`, which it will soon read itself. */
INLINE const word *next_to_fetch(View *view, const word *otherwise) {
    if (view->halves_fetched == view->halves_coming) return otherwise;
    int64_t half = view->halves_fetched++;
    return view->cache + view->coming[half / 2] * view->page_words + half % 2 * (view->page_words / 2);
}

INLINE int64_t first_seen(const Op *op, int64_t position) {
    return op->window && position >= op->window ? position - op->window + 1 : 0;
}

/* Neighbouring sequences often start with the same pages, which are in the CPU's cache already. */
INLINE void find_coming(View *view, const Op *op, const Step *step, const Tile *tile) {
    const Tile *next = tile + 1;
    if (next == step->tiles + step->tile_count || next->table == tile->table) return;
    int64_t position = step->positions[next->first_query / (step->heads / step->kv_heads)];
    int64_t page = first_seen(op, position) / PAGE_TOKENS, stop = position / PAGE_TOKENS + 1;
    const int32_t *own = step->tables + tile->table, *coming = step->tables + next->table;
    while (page < stop && own + page < view->table + view->pages && own[page] == coming[page]) page++;
    view->coming = coming + page;
    view->halves_coming = 2 * (stop - page);
    /* A first touch of each page has the CPU look their addresses up side by side. */
    for (int64_t end = least(stop, page + 32); page < end; page++)
        __builtin_prefetch(view->cache + coming[page] * view->page_words, 0, 2);
}

INLINE int64_t padded_dim(const Step *step) { return (step->head_dim + 15) / 16 * 16; }

INLINE const word *key_vector(const View *view, uint64_t number) {
    return view->cache + view->table[number * LANES / PAGE_TOKENS] * view->page_words + number * LANES % PAGE_TOKENS;
}

INLINE const word *page_values(const View *view, int64_t page) {
    return view->cache + view->table[page] * view->page_words + view->page_words / 2;
}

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

#define STORED float
#define PER_WORD 1
#define TYPED(name) name##_float32
#include "typed.h"

#define STORED uint16_t
#define PER_WORD 2
#define TYPED(name) name##_bfloat16
#include "typed.h"

const Kernels VARIANT[2] = {{PANEL, count_float32, run_float32}, {PANEL, count_bfloat16, run_bfloat16}};
