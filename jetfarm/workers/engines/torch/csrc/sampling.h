/* Passes over one row of float32 logits. sampling.py holds the same noise in torch. */

INLINE uvec scramble(uvec h) {
    h = (h ^ (h >> 16)) * 0x85ebca6bu;
    h = (h ^ (h >> 13)) * 0xc2b2ae35u;
    return h ^ (h >> 16);
}

INLINE vec gumbel(ivec tokens, uint64_t key) {
    uvec bits = scramble(scramble((uvec)tokens + (uint32_t)key) ^ (uint32_t)(key >> 32));
    vec u = (__builtin_convertvector((ivec)(bits >> 1), vec) + 0.5f) * (0.99999988f / 2147483648.0f);
    /* The winners are the tokens with tiny u, which 1 - u would round away. */
    vec series = u * (1.0f + u * (0.5f + u * (1.0f / 3 + u * 0.25f)));
    return -log_of(choose(u < 1.0f / 32, series, -log_of(1.0f - u)));
}

INLINE int32_t pick_token(const float *logits, int64_t count, float temperature, uint64_t key, int noisy) {
    vec best = splat(-INFINITY);
    ivec tokens = lane_numbers(), winners = tokens, broken = {0};
    for (int64_t i = 0; i < count; i += LANES, tokens += LANES) {
        vec x = load_upto(logits + i, count - i, -INFINITY);
        if (noisy) x += temperature * gumbel(tokens, key);
        broken |= x != x;
        winners = (ivec)choose(x > best, (vec)tokens, (vec)winners);
        best = larger(x, best);
    }
    float top = max_of(best);
    int32_t winner = INT32_MAX;
    for (int i = 0; i < LANES; i++) {
        if (broken[i]) return -1;
        if (best[i] == top && winners[i] < winner) winner = winners[i];
    }
    return isfinite(top) ? winner : -1;
}

static void pick(const Op *op, const Step *step, int64_t row) {
    const float *logits = (const float *)op->input + row * op->inputs;
    float temperature = step->temperatures[row];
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
