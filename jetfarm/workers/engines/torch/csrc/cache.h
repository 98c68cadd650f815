/* The KV cache. A page holds its keys and values the way a matrix product wants its right-hand side:
 *
 *     keys    [word of the head][PAGE_TOKENS]     values    [word of the tokens][padded head]
 *
 * So prefill and decode are the same two products, on pages read in place.
 */

INLINE STORED *TYPED(page_at)(const Op *op, const Step *step, int64_t kv_head, int64_t page) {
    return (STORED *)op->cache + (kv_head * step->pages + page) * 2 * PAGE_TOKENS * padded_dim(step);
}

/* One token's key is a word in each line of its page, and none of them is likely to be in the CPU's cache. */
static __attribute__((noinline)) void TYPED(fetch_row)(const Op *op, const Step *step, int64_t row) {
    int64_t width = (step->heads + 2 * step->kv_heads) * step->head_dim, padded = padded_dim(step);
    int64_t slot = step->slots[row], lane = slot % PAGE_TOKENS;
    fetch((const float *)op->input + row * width, width * sizeof(float));
    for (int64_t h = 0; h < step->kv_heads; h++) {
        const STORED *page = TYPED(page_at)(op, step, h, slot / PAGE_TOKENS);
        if (!lane || slot != step->slots[row - 1] + 1) fetch(page, PAGE_TOKENS * padded * sizeof(STORED));
        fetch(page + (PAGE_TOKENS + lane / PER_WORD * PER_WORD) * padded, padded * sizeof(word));
    }
    __asm__ volatile(""); /* or the compiler finds that the function does nothing, and drops the call */
}

static void TYPED(store_row)(const Op *op, const Step *step, int64_t row) {
    int64_t dim = step->head_dim, padded = padded_dim(step), slot = step->slots[row], lane = slot % PAGE_TOKENS;
    const float *queries = (const float *)op->input + row * (step->heads + 2 * step->kv_heads) * dim;
    const float *keys = queries + step->heads * dim, *values = keys + step->kv_heads * dim;
    float head[MAX_HEAD_DIM];
    STORED narrow[MAX_HEAD_DIM];
    for (int64_t d = dim; d < padded; d++) head[d] = 0;
    if (row + 1 < step->rows) TYPED(fetch_row)(op, step, row + 1);

    for (int64_t h = 0; h < step->heads; h++) {
        place_head(head, queries + h * dim, op->q_norm, op, step, row);
        STORED *to = (STORED *)op->output + (row * step->heads + h) * padded;
        for (int64_t d = 0; d < padded; d += LANES) TYPED(put)(to + d, load(head + d), LANES);
    }
    for (int64_t h = 0; h < step->kv_heads; h++) {
        STORED *page = TYPED(page_at)(op, step, h, slot / PAGE_TOKENS);
        /* A masked value is multiplied by 0, which does not hide a NaN. So the cache's values are always finite, and
         * a broken one poisons its key instead, which only the queries that may see it ever use. */
        vec zeros = {0};
        for (int64_t d = 0; d < dim; d += LANES) zeros += load_upto(values + h * dim + d, dim - d, 0) * 2.0f * 0.0f;
        int broken = sum_of(zeros) != 0;

        word *to = (word *)(page + PAGE_TOKENS * padded) + lane / PER_WORD * padded;
        for (int64_t d = 0; d < padded; d += LANES) {
            vec value = broken ? splat(0) : load_upto(values + h * dim + d, dim - d, 0);
            if (PER_WORD == 1)
                store(to + d, value);
            else
                store_halves(to + d, value, lane % 2);
        }

        place_head(head, keys + h * dim, op->k_norm, op, step, row);
        if (broken) head[0] = NAN;
        for (int64_t d = 0; d < padded; d += LANES) TYPED(put)(narrow + d, load(head + d), LANES);
        for (int64_t k = 0; k < padded / PER_WORD; k++) ((word *)page)[k * PAGE_TOKENS + lane] = ((word *)narrow)[k];
    }
}

/* In order, since one copy's target may be the next one's source. */
static void TYPED(copy_pages)(const Op *op, const Step *step, int64_t kv_head) {
    int64_t padded = padded_dim(step);
    for (const Copy *copy = step->copies; copy < step->copies + step->copy_count; copy++) {
        const STORED *from = TYPED(page_at)(op, step, kv_head, copy->source);
        STORED *to = TYPED(page_at)(op, step, kv_head, copy->target);
        for (int64_t i = 0; i < padded / PER_WORD * PAGE_TOKENS; i += LANES) {
            ivec wanted = lane_numbers() + (int32_t)(i % PAGE_TOKENS) < copy->tokens;
            store((word *)to + i, choose(wanted, load((const word *)from + i), load((word *)to + i)));
        }
        from += PAGE_TOKENS * padded, to += PAGE_TOKENS * padded;
        int64_t whole = copy->tokens / PER_WORD * PER_WORD * padded;
        memcpy(to, from, whole * sizeof(STORED));
        if (copy->tokens % PER_WORD)
            for (int64_t d = 0; d < padded; d++) to[whole + d * PER_WORD] = from[whole + d * PER_WORD];
    }
}
