/* What a BERT-shaped encoder needs beyond the products: LayerNorm, and attention within each text's own rows. */

#if PER_WORD == 1
/* Texts are short and heads narrow, so these tiles are two vectors wide on every instruction set. */
enum { SPAN = 2 * LANES };

INLINE int64_t in_spans(int64_t count) { return ceil_div(count, SPAN) * SPAN; }

static size_t self_attention_bytes(const Step *step) {
    int64_t length = in_spans(step->longest), dim = in_spans(step->head_dim);
    return (2 * length * dim + TILE_ROWS * (length + dim)) * sizeof(float);
}

/* to [rows][width] = left [rows][depth] x right [depth][width]. Only `left` has a stride of its own. */
INLINE void span_product(const int rows, float *to, const float *left, int64_t stride, const float *right,
                         int64_t depth, int64_t width) {
    for (int64_t column = 0; column < width; column += SPAN) {
        vec sums[TILE_ROWS][2];
        UNROLLED for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (vec){0};
        for (int64_t k = 0; k < depth; k++) {
            vec low = load(right + k * width + column), high = load(right + k * width + column + LANES);
            UNROLLED for (int i = 0; i < rows; i++) {
                vec repeated = splat(left[i * stride + k]);
                sums[i][0] = add_product(sums[i][0], repeated, low);
                sums[i][1] = add_product(sums[i][1], repeated, high);
            }
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < 2; j++) store(to + i * width + column + j * LANES, sums[i][j]);
        }
    }
}

APART void small_product(int rows, float *to, const float *left, int64_t stride, const float *right, int64_t depth,
                         int64_t width) {
    WITH_CONSTANT_ROWS(rows, span_product, to, left, stride, right, depth, width);
}

/* Turns scores into weights, and returns 1 / their sum. */
INLINE float soften_row(float *scores, const float *bias, int32_t length, float scale) {
    vec best = splat(-INFINITY), sum = {0};
    for (int32_t i = 0; i < length; i += LANES) {
        vec score = load(scores + i) * scale;
        if (bias) score += load_upto(bias + i, length - i, 0);
        score = choose(lane_numbers() < length - i, score, splat(-INFINITY));
        store(scores + i, score);
        best = larger(score, best);
    }
    float top = max_of(best);
    for (int32_t i = 0; i < length; i += LANES) {
        vec weight = exp2_of((load(scores + i) - top) * LOG2_E, 0);
        store(scores + i, weight);
        sum += weight;
    }
    return 1.0f / sum_of(sum);
}
#endif

/* One head of one piece, in float32 whatever is stored. */
APART void TYPED(self_attend)(const Op *op, const Step *step, int64_t task, float *scratch) {
    const Piece *piece = step->pieces + task / step->heads;
    int64_t head = task % step->heads, dim = step->head_dim, width = step->heads * dim, stride = 3 * width;
    int64_t length = piece->length, padded_length = in_spans(length), padded = in_spans(dim);
    const float *queries = (const float *)op->input + piece->row * stride + head * dim;
    float *keys = scratch, *values = keys + dim * padded_length; /* [dim][padded_length] and [length][padded] */
    float *scores = values + length * padded, *totals = scores + TILE_ROWS * padded_length;
    for (int64_t d = 0; d < dim; d++) memset(keys + (d + 1) * padded_length - SPAN, 0, SPAN * sizeof(float));
    for (int64_t token = 0; token < length; token++) {
        const float *key = queries + token * stride + width, *value = key + width;
        for (int64_t d = 0; d < dim; d++) keys[d * padded_length + token] = key[d];
        for (int64_t d = 0; d < padded; d += LANES)
            store(values + token * padded + d, load_upto(value + d, dim - d, 0));
    }
    const float *bias = op->bias ? op->bias + head * (2 * op->window - 1) + op->window - 1 : NULL;
    for (int64_t query = piece->first_query, stop = query + piece->queries; query < stop; query += TILE_ROWS) {
        int rows = least(TILE_ROWS, stop - query);
        float inverse_sums[TILE_ROWS];
        small_product(rows, scores, queries + query * stride, stride, keys, dim, padded_length);
        for (int i = 0; i < rows; i++)
            inverse_sums[i] = soften_row(scores + i * padded_length, bias ? bias - query - i : NULL, length, op->scale);
        small_product(rows, totals, scores, padded_length, values, length, padded);
        for (int i = 0; i < rows; i++) {
            STORED *output = (STORED *)op->output + (piece->row + query + i) * width + head * dim;
            for (int64_t d = 0; d < dim; d += LANES)
                TYPED(put)(output + d, load(totals + i * padded + d) * inverse_sums[i], dim - d);
        }
    }
}

static void TYPED(layer_norm)(const Op *op, int64_t row) {
    int64_t count = op->inputs;
    float *states = (float *)op->input + row * count;
    vec sum = {0}, squares = {0};
    for (int64_t i = 0; i < count; i += LANES) sum += load_upto(states + i, count - i, 0);
    float mean = sum_of(sum) / count;
    for (int64_t i = 0; i < count; i += LANES) {
        vec centred = load_upto(states + i, count - i, mean) - mean;
        squares += centred * centred;
    }
    float scale = 1.0f / sqrtf(sum_of(squares) / count + op->epsilon);
    for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        vec normed = (load_upto(states + i, left, 0) - mean) * scale;
        normed = normed * load_upto((const float *)op->weight + i, left, 0) + load_upto(op->bias + i, left, 0);
        store_upto(states + i, normed, left);
        if (op->output != op->input) TYPED(put)((STORED *)op->output + row * count + i, normed, left);
    }
}
