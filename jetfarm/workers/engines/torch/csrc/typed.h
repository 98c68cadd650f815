/* The kernels for one stored type. kernels.h includes this once for each, with STORED, PER_WORD and TYPED set. */

INLINE void TYPED(put)(STORED *to, vec v, int64_t count) {
#if PER_WORD == 1
    store_upto(to, v, count);
#else
    hvec narrow = to_bfloat16(v);
    if (__builtin_expect(count >= LANES, 1)) {
        memcpy(to, &narrow, sizeof narrow);
    } else {
        hvec end = narrow;
        copy_end(to, &end, count * 2);
    }
#endif
}

/* Zeros follow the first `count` numbers. */
INLINE vec TYPED(get)(const STORED *from, int64_t count) {
#if PER_WORD == 1
    return load_upto(from, count, 0);
#else
    hvec narrow, end = {0};
    if (__builtin_expect(count < LANES, 0)) copy_end(&end, from, count * 2), from = (const STORED *)&end;
    memcpy(&narrow, from, sizeof narrow);
    return from_bfloat16(narrow);
#endif
}

/* The heart of every product: one word of each row times one word of each column. */
INLINE void TYPED(accumulate)(const int rows, vec sums[TILE_ROWS][WIDTH], const word *left, int64_t stride,
                              const vec columns[WIDTH]) {
    UNROLLED for (int i = 0; i < rows; i++) {
        vec repeated = (vec)(left[i * stride] + (uvec){0});
        UNROLLED for (int j = 0; j < WIDTH; j++)
            sums[i][j] = PER_WORD == 1 ? add_product(sums[i][j], repeated, columns[j])
                                       : dot_pairs(sums[i][j], repeated, columns[j]);
    }
}

#include "cache.h"

#include "attention.h"
#include "encoder.h"
#include "linear.h"

static int64_t TYPED(count)(const Op *op, const Step *step) {
    switch (op->kind) {
    case NORM:
    case LAYER_NORM:
    case QUANTISE:
    case STORE: return ceil_div(step->rows, TASK_ROWS);
    case COPY: return step->copy_count ? step->kv_heads : 0;
    case ATTEND: return step->kv_heads * attention_runs(step);
    case SELF_ATTEND: return step->piece_count * step->heads;
    case PICK:
    case LOG_TOTAL: return step->rows;
    default: return ceil_div(step->rows, TILE_ROWS) * TYPED(panel_count)(op);
    }
}

INLINE void TYPED(run_task)(const Op *op, const Step *step, int64_t task, void *scratch) {
    int64_t row = task * TASK_ROWS, end = least(row + TASK_ROWS, step->rows);
    switch (op->kind) {
    case NORM:
        for (; row < end; row++) TYPED(norm)(op, row);
        break;
    case LAYER_NORM:
        for (; row < end; row++) TYPED(layer_norm)(op, row);
        break;
    case STORE:
        for (; row < end; row++) TYPED(store_row)(op, step, row);
        break;
    case QUANTISE:
        for (; row < end; row++) TYPED(quantise)(op, row, scratch);
        break;
    case COPY: TYPED(copy_pages)(op, step, task); break;
    case ATTEND: TYPED(attend)(op, step, task, scratch); break;
    case SELF_ATTEND: TYPED(self_attend)(op, step, task, scratch); break;
    case PICK: pick(op, step, task); break;
    case LOG_TOTAL: log_total(op, task); break;
    }
}

static void TYPED(run)(const Op *op, const Step *step, int64_t task, int64_t stop, Scratch *scratch) {
    if (op->kind == LINEAR || op->kind == LINEAR_ADD || op->kind == LINEAR_GATED || op->kind == LINEAR_GELU)
        TYPED(linear)(op, step, task, stop, scratch);
    else
        for (; task < stop; task++) TYPED(run_task)(op, step, task, scratch->memory);
}

#undef STORED
#undef PER_WORD
#undef TYPED
