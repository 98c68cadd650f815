/* Passes over one row of float32 logits. picking.py does the same in torch. */

INLINE uvec scramble(uvec h) {
    h = (h ^ (h >> 16)) * 0x85ebca6bu;
    h = (h ^ (h >> 13)) * 0xc2b2ae35u;
    return h ^ (h >> 16);
}

INLINE int any_lane(ivec mask) {
#if AVX512
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif AVX2
    return _mm256_movemask_ps((__m256)mask);
#else
    int32_t any = 0;
    UNROLLED for (int i = 0; i < LANES; i++) any |= mask[i];
    return any;
#endif
}

INLINE vec uniform_noise(ivec tokens, uint64_t key) {
    uvec bits = scramble(scramble((uvec)tokens + (uint32_t)key) ^ (uint32_t)(key >> 32));
    return (__builtin_convertvector((ivec)(bits >> 1), vec) + 0.5f) * (0.99999988f / 2147483648.0f);
}

INLINE vec gumbel(vec u) {
    /* The winners are the tokens with tiny u, which 1 - u would round away. */
    vec series = u * (1.0f + u * (0.5f + u * (1.0f / 3 + u * 0.25f)));
    return -log_of(choose(u < 1.0f / 32, series, -log_of(1.0f - u)));
}

/* More than gumbel(u), which is below -log(u): a float's bits, read as an integer, never overstate its logarithm. */
INLINE vec gumbel_bound(vec u) {
    return __builtin_convertvector(0x3f800000 - (ivec)u, vec) * (LN_2 / (1 << 23)) + 0.01f;
}

/* Few tokens can beat the best so far, so the logarithms are seldom taken. */
INLINE int32_t pick_token(const float *logits, int64_t count, float temperature, uint64_t key, int noisy) {
    float best = -INFINITY;
    int32_t winner = -1;
    ivec tokens = lane_numbers();
    for (int64_t i = 0; i < count; i += LANES, tokens += LANES) {
        vec x = load_upto(logits + i, count - i, -INFINITY);
        if (noisy) {
            if (!any_lane(x != -INFINITY)) continue;
            vec u = uniform_noise(tokens, key);
            if (!any_lane(~(x + temperature * gumbel_bound(u) <= best))) continue;
            x += temperature * gumbel(u);
        }
        if (!any_lane(~(x <= best))) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (x[lane] != x[lane]) return -1;
            if (x[lane] > best) best = x[lane], winner = i + lane;
        }
    }
    return isfinite(best) ? winner : -1;
}

/* One row's, as in `_KNOBS` in sampling.py. A top_k of 0 keeps all. */
typedef struct {
    float top_k, top_p, min_p;
} Filter;

/* A row of logits with no NaN, whose token x weighs 2^((x - top) * scale). */
typedef struct {
    const float *logits;
    int64_t count;
    float top, scale;
} Candidates;

enum { BINS = 2048 };

/* Integers in the order of the floats that have these bits, and back again. */
INLINE ivec in_order(ivec bits) { return bits ^ ((bits >> 31) & INT32_MAX); }
INLINE int32_t rank_of(float x) { return in_order((ivec)splat(x + 0.0f))[0]; }

INLINE vec weight_of(const Candidates *row, vec x) { return exp2_of((x - row->top) * row->scale, 0); }

/* The highest logit such that those from it up number `wanted`, or weigh that much. It is known to be `floor` or more.
 * Each pass makes a histogram of the range that is left, and keeps one bin of it, so there are at most three. */
static float edge_of(const Candidates *row, float floor, double wanted, int weighed) {
    int64_t low = rank_of(floor), high = rank_of(row->top);
    while (low < high) {
        int shift = 0;
        while ((high - low) >> shift >= BINS) shift++;
        double bins[BINS] = {0};
        for (int64_t i = 0; i < row->count; i += LANES) {
            vec x = load_upto(row->logits + i, row->count - i, -INFINITY) + 0.0f; /* -0 ranks as 0 */
            ivec ranks = in_order((ivec)x), inside = (ranks >= (int32_t)low) & (ranks <= (int32_t)high);
            if (!any_lane(inside)) continue;
            vec weights = choose(inside, weighed ? weight_of(row, x) : splat(1), splat(0));
            uvec places = (((uvec)ranks - (uint32_t)low) >> shift) % BINS;
            UNROLLED for (int lane = 0; lane < LANES; lane++) bins[places[lane]] += weights[lane];
        }
        int64_t bin = (high - low) >> shift;
        for (; bin > 0 && bins[bin] < wanted; bin--) wanted -= bins[bin];
        low += bin << shift;
        high = least(high, low + (INT64_C(1) << shift) - 1);
    }
    return ((vec)in_order((int32_t)low + (ivec){0}))[0];
}

/* Deals the tokens into k hands or more. Each has a best, so the worst of those is not above the kth of all. */
static float floor_of_top(const Candidates *row, int64_t k) {
    int64_t stride = ceil_div(k, LANES) * LANES;
    vec worst = splat(-INFINITY); /* negated */
    for (int64_t first = 0; first < stride; first += LANES) {
        vec best = splat(-INFINITY);
        for (int64_t i = first; i < row->count; i += stride)
            best = larger(load_upto(row->logits + i, row->count - i, -INFINITY), best);
        worst = larger(-best, worst);
    }
    return -max_of(worst);
}

/* The weight of the k likeliest tokens, of which the last is `kth`. Further tokens that tie with it do not count. */
static double weight_of_top(const Candidates *row, int64_t k, float kth) {
    double total = 0;
    for (int64_t block = 0; block < row->count; block += 64 * LANES) { /* a long sum of floats would lose the small */
        vec sum = {0}, taken = {0};
        for (int64_t i = block; i < least(row->count, block + 64 * LANES); i += LANES) {
            vec x = load_upto(row->logits + i, row->count - i, -INFINITY);
            if (!any_lane(x > kth)) continue;
            sum += choose(x > kth, weight_of(row, x), splat(0));
            taken += choose(x > kth, splat(1), splat(0));
        }
        total += sum_of(sum);
        k -= (int64_t)sum_of(taken);
    }
    return total + k * (double)weight_of(row, splat(kth))[0];
}

/* top_k, then top_p among what is left, then min_p. Each keeps the likeliest tokens, so one bound says it all. */
static void apply_filter(float *logits, int64_t count, float temperature, Filter filter) {
    vec best = splat(-INFINITY);
    ivec broken = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_upto(logits + i, count - i, -INFINITY);
        broken |= x != x;
        best = larger(x, best);
    }
    temperature = fmaxf(temperature, 1e-30f);
    Candidates row = {logits, count, max_of(best), LOG2_E / temperature};
    if (any_lane(broken) || !isfinite(row.top)) return;
    int64_t k = filter.top_k > 0 && filter.top_k < count ? (int64_t)filter.top_k : count;
    float lowest = k < count ? edge_of(&row, floor_of_top(&row, k), k, 0) : -INFINITY;
    if (filter.top_p < 1) {
        double total = weight_of_top(&row, k, lowest);
        /* All the tokens below this floor together weigh less than may be dropped. */
        float floor = row.top + temperature * logf((1 - filter.top_p) * total / count / 2);
        lowest = edge_of(&row, fmaxf(lowest, nextafterf(floor, -INFINITY)), filter.top_p * total, 1);
    }
    lowest = fmaxf(lowest, row.top + temperature * logf(filter.min_p));
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_upto(logits + i, count - i, -INFINITY);
        store_upto(logits + i, choose(x < lowest, splat(-INFINITY), x), count - i);
    }
}

/* `mask` has a bit for each token that may come. Inside a string nearly all are set, and elsewhere nearly none. */
static void apply_mask(float *logits, int64_t count, const uint32_t *mask) {
    uvec lane_bits = ((uvec){0} + 1) << (uvec)lane_numbers();
    for (int64_t first = 0; first < count; first += 32) {
        uint32_t allowed = mask[first / 32];
        for (int64_t i = first; allowed != UINT32_MAX && i < least(count, first + 32); i += LANES) {
            vec x = load_upto(logits + i, count - i, 0);
            store_upto(logits + i, choose((lane_bits & (allowed >> (i - first))) != 0, x, splat(-INFINITY)), count - i);
        }
    }
}

/* The op's `weight`, if it has one, is a mask of `window` words for each row, and its `bias` a Filter for each row.
 * What they drop is overwritten with -inf. */
static void pick(const Op *op, const Step *step, int64_t row) {
    float *logits = (float *)op->input + row * op->inputs;
    if (op->weight) apply_mask(logits, op->inputs, (const uint32_t *)op->weight + row * op->window);
    float temperature = step->temperatures[row];
    Filter filter = op->bias ? ((const Filter *)op->bias)[row] : (Filter){0, 1, 0};
    if (temperature > 0 && (filter.top_k > 0 || filter.top_p < 1 || filter.min_p > 0))
        apply_filter(logits, op->inputs, temperature, filter);
    ((int32_t *)op->output)[row] = temperature > 0
                                       ? pick_token(logits, op->inputs, temperature, step->noise_keys[row], 1)
                                       : pick_token(logits, op->inputs, 0, 0, 0);
}

static void log_total(const Op *op, int64_t row) {
    int64_t count = op->inputs;
    const float *logits = (const float *)op->input + row * count;
    vec best = splat(-INFINITY), sum = {0};
    for (int64_t i = 0; i < count; i += LANES) best = larger(load_upto(logits + i, count - i, -INFINITY), best);
    float top = max_of(best);
    for (int64_t i = 0; i < count; i += LANES)
        sum += exp2_of((load_upto(logits + i, count - i, -INFINITY) - top) * LOG2_E, 0);
    ((float *)op->output)[row] = top + logf(sum_of(sum));
}
