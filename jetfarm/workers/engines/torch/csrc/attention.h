/* Attention over the paged cache: scores, softmax and values, segment by segment (see sharing.h). */

/* The distance between two queries, in words. No power of two, which would alias in L1. */
#define QUERY_WORDS (MAX_HEAD_DIM + 16)

INLINE void TYPED(score_panel)(const int rows, const int width, View *view, const int32_t *pages, int64_t first,
                               int64_t vectors, const word *queries, float *scores) {
    const word *keys[WIDTH], *ahead[WIDTH];
    UNROLLED for (int j = 0; j < width; j++) {
        uint64_t token = (first + j) * LANES, later = least(first + width + j, vectors - 1) * LANES;
        keys[j] = j * LANES % PAGE_TOKENS
                      ? keys[j - 1] + LANES
                      : view->cache + pages[token / PAGE_TOKENS] * view->page_words + token % PAGE_TOKENS;
        if (j * LANES % PAGE_TOKENS == 0)
            ahead[j] = next_to_fetch(view, view->cache + pages[later / PAGE_TOKENS] * view->page_words);
    }
    vec sums[TILE_ROWS][WIDTH];
    CLEAR(sums, rows);
    for (int64_t first_word = 0, words = view->padded / PER_WORD; first_word < words; first_word += TURNS) {
        UNROLLED for (int turn = 0; turn < TURNS; turn++) {
            int64_t k = first_word + turn;
            vec columns[WIDTH] = {0};
            UNROLLED for (int j = 0; j < width; j++) {
                columns[j] = load(keys[j] + k * PAGE_TOKENS);
                if (j * LANES % PAGE_TOKENS == 0) __builtin_prefetch(ahead[j] + k * PAGE_TOKENS);
            }
            TYPED(accumulate)(rows, sums, queries + k, QUERY_WORDS, columns);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < width; j++) store(scores + i * view->stride + (first + j) * LANES, sums[i][j]);
    }
}

INLINE void TYPED(score_keys)(const int rows, View *view, const Segment *segment, int query, const word *queries) {
    const int32_t *pages = view->list + segment->listed;
    float *scores = view->scores + query * view->stride + segment->first_page * PAGE_TOKENS;
    int64_t first = 0, vectors = segment->pages * (PAGE_TOKENS / LANES);
    queries += query * QUERY_WORDS;
    for (; first + WIDTH <= vectors; first += WIDTH)
        TYPED(score_panel)(rows, WIDTH, view, pages, first, vectors, queries, scores);
#if LANES * WIDTH > 16 /* a panel is several pages, and a vector one */
    if (vectors & 2) TYPED(score_panel)(rows, 2, view, pages, first, vectors, queries, scores);
    if (vectors & 1) TYPED(score_panel)(rows, 1, view, pages, vectors - 1, vectors, queries, scores);
#endif
}

/* Turns the scores that the query sees into weights, and the rest of its pages into zeros. Returns 1 / their sum. */
INLINE float TYPED(soften)(const Op *op, const Query *query, float *scores) {
    int64_t start = query->opening_page * PAGE_TOKENS, stop = (query->last / PAGE_TOKENS + 1) * PAGE_TOKENS;
    int32_t first = query->first, last = query->last;
    if (op->cap) cap_scores(scores + first / LANES * LANES, stop - first / LANES * LANES, op->cap / op->scale);
    for (int32_t i = start; i < first; i += LANES)
        store(scores + i, choose(lane_numbers() < first - i, splat(-INFINITY), load(scores + i)));
    for (int32_t i = last / LANES * LANES; i < stop; i += LANES)
        store(scores + i, choose(lane_numbers() > last - i, splat(-INFINITY), load(scores + i)));
    vec best = load(scores + start), other = load(scores + stop - LANES), sum = {0};
    for (int64_t i = start + LANES; i + LANES < stop; i += 2 * LANES)
        best = larger(load(scores + i), best), other = larger(load(scores + i + LANES), other);
    float scale = op->scale * LOG2_E, top = max_of(larger(best, other)) * scale;
    for (int64_t i = start; i < stop; i += LANES) {
        vec weight = exp2_of(load(scores + i) * scale - top, PER_WORD == 2);
        sum += weight;
        TYPED(put)((STORED *)scores + i, weight, LANES);
    }
    return 1.0f / sum_of(sum);
}

INLINE void TYPED(mix_values)(const int rows, View *view, const Segment *segment, int query, float *totals) {
    const int64_t words = PAGE_TOKENS / PER_WORD, fetched = view->fetched, padded = view->padded;
    const word *weights = (const word *)view->scores + query * view->stride + segment->first_page * words;
    const word *cache = view->cache + view->page_words / 2;
    const int32_t *pages = view->list + segment->listed;
    totals += query * padded;
    for (int64_t first = 0; first < padded; first += PANEL) {
        int64_t offsets[WIDTH]; /* past the head's end, the last vector is computed again */
        UNROLLED for (int j = 0; j < WIDTH; j++)
            offsets[j] = PANEL <= 16 ? first + j * LANES : least(first + j * LANES, padded - LANES);
        vec sums[TILE_ROWS][WIDTH];
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < WIDTH; j++) sums[i][j] = load(totals + i * padded + offsets[j]);
        }
        view->fetched = fetched; /* each pass over the head's columns fetches its own part of the same halves */
        for (int64_t page = 0; page < segment->pages; page++) {
            const word *values = cache + pages[page] * view->page_words;
            const word *ahead =
                next_to_fetch(view, cache + pages[least(page + 2, segment->pages - 1)] * view->page_words);
            _Pragma("GCC unroll 1") for (int64_t k = 0; k < words; k += TURNS) {
                UNROLLED for (int turn = 0; turn < TURNS; turn++, values += padded, ahead += padded) {
                    vec columns[WIDTH];
                    UNROLLED for (int j = 0; j < WIDTH; j++) {
                        columns[j] = load(values + offsets[j]);
                        if (j * LANES % 16 == 0) __builtin_prefetch(ahead + offsets[j]);
                    }
                    TYPED(accumulate)(rows, sums, weights + page * words + k + turn, view->stride, columns);
                }
            }
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < WIDTH; j++) store(totals + i * padded + offsets[j], sums[i][j]);
        }
    }
}

APART void TYPED(score_segment)(View *view, const Segment *segment, const word *queries) {
    limit_lead(view, segment->listed, segment->pages);
    for (int query = segment->first_query, left = segment->queries; left > 0; query += TILE_ROWS, left -= TILE_ROWS)
        WITH_CONSTANT_ROWS(left, TYPED(score_keys), view, segment, query, queries);
}

APART void TYPED(mix_segment)(View *view, const Segment *segment, float *totals) {
    limit_lead(view, view->listed + segment->listed, segment->pages);
    for (int query = segment->first_query, left = segment->queries; left > 0; query += TILE_ROWS, left -= TILE_ROWS)
        WITH_CONSTANT_ROWS(left, TYPED(mix_values), view, segment, query, totals);
}

APART void TYPED(attend)(const Op *op, const Step *step, int64_t task, float *scratch) {
    int64_t group = step->heads / step->kv_heads, padded = padded_dim(step), runs = attention_runs(step);
    int64_t kv_head = task / runs, first = task % runs * step->task_queries;
    int count = least(step->task_queries, step->reader_count * group - first);
    float *totals = scratch + step->task_queries * score_stride(step);
    View view;
    view.segments = (Segment *)(totals + step->task_queries * padded);
    view.list = (int32_t *)(view.segments + most_listed(step));
    view.segment_count = view.listed = view.fetched = 0;
    view.cache = (const word *)TYPED(page_at)(op, step, kv_head, 0);
    view.scores = scratch;
    view.page_words = 2 * PAGE_TOKENS * padded / PER_WORD;
    view.padded = padded;
    view.stride = score_stride(step);

    word queries[MAX_TASK_QUERIES * QUERY_WORDS] __attribute__((aligned(64)));
    int64_t heads[MAX_TASK_QUERIES];
    for (int i = 0; i < count; i++) {
        const Reader *reader = step->readers + (first + i) / group;
        int32_t last = step->positions[reader->row], seen = op->window ? most(0, last - op->window + 1) : 0;
        view.queries[i] = (Query){step->tables + reader->table, seen, last, INT32_MAX};
        heads[i] = reader->row * step->heads + kv_head * group + (first + i) % group;
        memcpy(queries + i * QUERY_WORDS, (const STORED *)op->input + heads[i] * padded, padded * sizeof(STORED));
    }
    find_segments(&view, 0, count, 0);
    for (int64_t i = 0; i < least(LEAST_LEAD, view.listed); i++) fetch(half_page(&view, i), 256);

    for (int64_t i = 0; i < view.segment_count; i++) TYPED(score_segment)(&view, view.segments + i, queries);
    float inverse_sums[MAX_TASK_QUERIES];
    for (int i = 0; i < count; i++) inverse_sums[i] = TYPED(soften)(op, view.queries + i, scratch + i * view.stride);
    memset(totals, 0, count * padded * sizeof(float));
    for (int64_t i = 0; i < view.segment_count; i++) TYPED(mix_segment)(&view, view.segments + i, totals);
    for (int i = 0; i < count; i++) {
        STORED *output = (STORED *)op->output + heads[i] * step->head_dim;
        for (int64_t d = 0; d < step->head_dim; d += LANES)
            TYPED(put)(output + d, load(totals + i * padded + d) * inverse_sums[i], step->head_dim - d);
    }
}
