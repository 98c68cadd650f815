/* Paged attention. A page holds its keys and values the way a matrix product wants its right-hand side:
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

INLINE void TYPED(score_keys)(const int rows, View *view, const word *queries, float *scores) {
    int64_t words = view->padded / PER_WORD, vectors = view->pages * (PAGE_TOKENS / LANES);
    for (int64_t first = 0; first < vectors; first += WIDTH) {
        const word *keys[WIDTH], *ahead[WIDTH];
        UNROLLED for (int j = 0; j < WIDTH; j++) {
            keys[j] = key_vector(view, least(first + j, vectors - 1));
            ahead[j] = key_vector(view, least(first + WIDTH + j, vectors - 1));
            if (j * LANES % PAGE_TOKENS == 0) ahead[j] = next_to_fetch(view, ahead[j]);
        }
        vec sums[TILE_ROWS][WIDTH];
        CLEAR(sums, rows);
        for (int64_t k = 0; k < words; k++) {
            vec columns[WIDTH];
            UNROLLED for (int j = 0; j < WIDTH; j++) {
                columns[j] = load(keys[j] + k * PAGE_TOKENS);
                if (j * LANES % PAGE_TOKENS == 0) __builtin_prefetch(ahead[j] + k * PAGE_TOKENS);
            }
            TYPED(accumulate)(rows, sums, queries + k, MAX_HEAD_DIM, columns);
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < WIDTH; j++) store(scores + i * view->stride + (first + j) * LANES, sums[i][j]);
        }
    }
}

/* Turns the scores from `first` to `last` into weights, the rest of the row into zeros, and returns 1 / their sum. */
INLINE float TYPED(soften)(float *scores, STORED *weights, int64_t count, int64_t first, int64_t last, float scale) {
    for (int64_t i = 0; i < first; i += LANES)
        store(scores + i, choose(lane_numbers() < (int32_t)(first - i), splat(-INFINITY), load(scores + i)));
    for (int64_t i = last / LANES * LANES; i < count; i += LANES)
        store(scores + i, choose(lane_numbers() > (int32_t)(last - i), splat(-INFINITY), load(scores + i)));
    vec best = load(scores), other = load(scores + count - LANES), sum = {0};
    for (int64_t i = LANES; i + LANES < count; i += 2 * LANES)
        best = larger(load(scores + i), best), other = larger(load(scores + i + LANES), other);
    float top = max_of(larger(best, other)) * scale;
    for (int64_t i = 0; i < count; i += LANES) {
        vec weight = exp2_of(load(scores + i) * scale - top, PER_WORD == 2);
        sum += weight;
        TYPED(put)(weights + i, weight, LANES);
    }
    return 1.0f / sum_of(sum);
}

INLINE void TYPED(mix_values)(const int rows, View *view, const word *weights, const float *inverse_sums,
                              STORED *const *outputs, int64_t dim) {
    const int64_t words = PAGE_TOKENS / PER_WORD, fetched = view->halves_fetched;
    for (int64_t first = 0; first < dim; first += PANEL) {
        int64_t offsets[WIDTH];
        UNROLLED for (int j = 0; j < WIDTH; j++) offsets[j] = least(first + j * LANES, view->padded - LANES);
        vec sums[TILE_ROWS][WIDTH];
        CLEAR(sums, rows);
        for (int64_t page = 0; page < view->pages; page++) {
            const word *values = page_values(view, page), *ahead = page_values(view, least(page + 2, view->pages - 1));
            /* Each pass over the head's columns fetches its own part of the same halves. */
            view->halves_fetched = least(fetched + page, view->halves_coming);
            ahead = next_to_fetch(view, ahead);
            _Pragma("GCC unroll 1") for (int64_t k = 0; k < words; k++, values += view->padded, ahead += view->padded) {
                vec columns[WIDTH];
                UNROLLED for (int j = 0; j < WIDTH; j++) {
                    columns[j] = load(values + offsets[j]);
                    if (j * LANES % 16 == 0) __builtin_prefetch(ahead + offsets[j]);
                }
                TYPED(accumulate)(rows, sums, weights + page * words + k, view->stride, columns);
            }
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < WIDTH; j++)
                TYPED(put)(outputs[i] + first + j * LANES, sums[i][j] * inverse_sums[i], dim - first - j * LANES);
        }
    }
}

static __attribute__((noinline)) void TYPED(attend)(const Op *op, const Step *step, int64_t task, float *scores) {
    const Tile *tile = step->tiles + task % step->tile_count;
    int64_t kv_head = task / step->tile_count, group = step->heads / step->kv_heads, padded = padded_dim(step);
    word queries[TILE_ROWS * MAX_HEAD_DIM];
    STORED *outputs[TILE_ROWS];
    int64_t firsts[TILE_ROWS] = {0}, lasts[TILE_ROWS] = {0};
    for (int i = 0; i < tile->queries; i++) {
        int64_t query = tile->first_query + i, row = query / group;
        int64_t head = row * step->heads + kv_head * group + query % group;
        memcpy(queries + i * MAX_HEAD_DIM, (const STORED *)op->input + head * padded, padded * sizeof(STORED));
        outputs[i] = (STORED *)op->output + head * step->head_dim;
        lasts[i] = step->positions[row];
        firsts[i] = first_seen(op, lasts[i]);
    }
    int64_t first_page = firsts[0] / PAGE_TOKENS, skipped = first_page * PAGE_TOKENS;
    View view = {
        .cache = (const word *)TYPED(page_at)(op, step, kv_head, 0),
        .table = step->tables + tile->table + first_page,
        .pages = lasts[tile->queries - 1] / PAGE_TOKENS + 1 - first_page,
        .page_words = 2 * PAGE_TOKENS * padded / PER_WORD,
        .padded = padded,
        .stride = score_stride(step),
    };
    find_coming(&view, op, step, tile);
    WITH_CONSTANT_ROWS(tile->queries, TYPED(score_keys), &view, queries, scores);
    word *weights = (word *)(scores + TILE_ROWS * view.stride);
    float inverse_sums[TILE_ROWS];
    for (int i = 0; op->cap && i < tile->queries; i++)
        cap_scores(scores + i * view.stride, view.pages * PAGE_TOKENS, op->cap / op->scale);
    for (int i = 0; i < tile->queries; i++)
        inverse_sums[i] = TYPED(soften)(scores + i * view.stride, (STORED *)(weights + i * view.stride),
                                        view.pages * PAGE_TOKENS, firsts[i] - skipped, lasts[i] - skipped,
                                        op->scale * LOG2_E);
    WITH_CONSTANT_ROWS(tile->queries, TYPED(mix_values), &view, weights, inverse_sums, outputs, step->head_dim);
    while (view.halves_fetched < view.halves_coming) fetch(next_to_fetch(&view, NULL), view.page_words * 2);
}
