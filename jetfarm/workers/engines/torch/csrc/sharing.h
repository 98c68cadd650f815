/* Which queries of an attention task read which pages together.
 *
 * A task is a run of queries, of one sequence or of several, that read the same KV head. Sequences with a common
 * prefix are neighbours, so their page tables form a tree, whose edges are the task's segments:
 *
 *     queries 0-8   pages 0-36 ─┬─ queries 0-5   pages 37-38 ─┬─ queries 0-2   page 39
 *                               │                             └─ queries 3-5   pages 39-40
 *                               └─ queries 6-8   pages 37-39
 *
 * Each segment is one matrix product. A query meets its segments in order, so its sums are those that it would have
 * alone, to the last bit.
 */

enum { SEGMENT_PAGES = 48, LEAST_LEAD = 4, MOST_LEAD = 48 };

typedef struct {
    int32_t first_query, queries, first_page, pages, listed; /* `listed` is where its pages start in the list */
} Segment;

typedef struct {
    const int32_t *table;
    int32_t first, last;  /* the positions that it sees */
    int32_t opening_page; /* that of its first segment */
} Query;

typedef struct {
    Query queries[MAX_TASK_QUERIES];
    Segment *segments;
    int32_t *list; /* the pages of every segment */
    int64_t segment_count, listed, fetched, fetch_limit;
    const word *cache;
    float *scores; /* [query][position], and then the weights in their place */
    int64_t page_words, padded, stride;
} View;

/* Floats between two queries' scores: room for a panel past the end, and no power of two, which would alias in L1. */
INLINE int64_t score_stride(const Step *step) { return (step->longest + 127) / 128 * 128 + 80; }

/* Tasks for each KV head. */
INLINE int64_t attention_runs(const Step *step) {
    return ceil_div(step->reader_count * (step->heads / step->kv_heads), step->task_queries);
}

INLINE int64_t most_listed(const Step *step) { return step->task_queries * ceil_div(step->longest, PAGE_TOKENS); }

INLINE size_t attention_bytes(const Step *step) {
    return step->task_queries * (score_stride(step) + padded_dim(step)) * sizeof(float) +
           most_listed(step) * (sizeof(Segment) + sizeof(int32_t));
}

INLINE int read_together(const Query *a, const Query *b, int64_t page) {
    return least(a->last, b->last) / PAGE_TOKENS >= page && a->table[page] == b->table[page];
}

/* Long segments are cut, so that their pages stay in the CPU's cache from one tile of queries to the next. */
static void add_segments(View *view, int first, int stop, int64_t page, int64_t stop_page) {
    int64_t earliest = INT64_MAX;
    for (int i = first; i < stop; i++) earliest = least(earliest, view->queries[i].first / PAGE_TOKENS);
    for (page = most(page, earliest); page < stop_page;) {
        int64_t pages = stop - first > TILE_ROWS ? least(SEGMENT_PAGES, stop_page - page) : stop_page - page;
        view->segments[view->segment_count++] = (Segment){first, stop - first, page, pages, view->listed};
        for (int i = first; i < stop; i++) view->queries[i].opening_page = least(view->queries[i].opening_page, page);
        while (pages--) view->list[view->listed++] = view->queries[first].table[page++];
    }
}

/* The segments of queries that have read everything before `page`. */
static void find_segments(View *view, int first, int stop, int64_t page) {
    for (int end; first < stop; first = end) {
        const Query *leader = view->queries + first;
        int64_t stop_page = leader->last / PAGE_TOKENS + 1;
        for (end = first + 1; end < stop && read_together(leader, view->queries + end, page); end++) {
            const Query *query = view->queries + end;
            stop_page = least(stop_page, query->last / PAGE_TOKENS + 1);
            for (int64_t at = page; query->table != query[-1].table && at < stop_page; at++)
                if (query->table[at] != leader->table[at]) stop_page = at;
        }
        if (stop_page <= page) continue;
        add_segments(view, first, end, page, stop_page);
        find_segments(view, first, end, stop_page);
    }
}

/* A task reads the keys of its listed pages, and then their values. */
INLINE const word *half_page(const View *view, int64_t number) {
    int values = number >= view->listed;
    return view->cache + view->list[number - values * view->listed] * view->page_words + values * view->page_words / 2;
}

/* Decoding is bound by memory, so for each half of a page that a tile reads, it fetches a later one during the sums.
 * The tiles of a shared prefix thus gain a lead for the pages that follow it. */
INLINE const word *next_to_fetch(View *view, const word *otherwise) {
    return view->fetched < view->fetch_limit ? half_page(view, view->fetched++) : otherwise;
}

INLINE void limit_lead(View *view, int64_t reading, int64_t pages) {
    view->fetched = most(view->fetched, reading + LEAST_LEAD);
    view->fetch_limit = least(2 * view->listed, reading + pages + MOST_LEAD);
}
