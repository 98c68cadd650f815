/* Matrix products with packed weights: [panel][word of the input][PANEL columns].
 *
 * A task is one tile of TILE_ROWS x PANEL sums, held in registers from the first input to the last. So a row's result
 * never depends on the other rows, or on the number of threads.
 */

INLINE void TYPED(finish_linear)(const Op *op, vec sums[WIDTH], int64_t row, int64_t panel) {
    if (op->bias) {
        UNROLLED for (int j = 0; j < WIDTH; j++) sums[j] += load(op->bias + panel * PANEL + j * LANES);
    }
    if (op->kind == LINEAR_GATED) {
        UNROLLED for (int j = 0; j < WIDTH / 2; j++) {
            int64_t column = panel * (PANEL / 2) + j * LANES;
            vec gated = sums[j] / (1.0f + exp2_of(sums[j] * -LOG2_E, PER_WORD == 2)) * sums[WIDTH / 2 + j];
            TYPED(put)((STORED *)op->output + row * op->outputs + column, gated, op->outputs - column);
        }
        return;
    }
    UNROLLED for (int j = 0; j < WIDTH; j++) {
        int64_t column = panel * PANEL + j * LANES, left = op->outputs - column;
        float *to = (float *)op->output + row * op->outputs + column;
        store_upto(to, op->kind == LINEAR_ADD ? sums[j] + load_upto(to, left, 0) : sums[j], left);
    }
}

INLINE void TYPED(linear_tile)(const int rows, const Op *op, int64_t row, int64_t panel, const char *ahead,
                               int64_t ahead_step) {
    int64_t words = op->inputs / PER_WORD;
    const word *input = (const word *)op->input + row * words;
    const word *weight = (const word *)op->weight + panel * words * PANEL;
    vec sums[TILE_ROWS][WIDTH];
    CLEAR(sums, rows);
    int gated = op->kind == LINEAR_GATED;
    int64_t size = gated ? sizeof(STORED) : sizeof(float), columns = gated ? PANEL / 2 : PANEL;
    UNROLLED for (int i = 0; i < rows; i++)
        fetch((char *)op->output + ((row + i) * op->outputs + panel * columns) * size, columns * size);
    for (int64_t k = 0; k < words; k++, weight += PANEL, ahead += ahead_step) {
        vec weights[WIDTH];
        UNROLLED for (int j = 0; j < WIDTH; j++) weights[j] = load(weight + j * LANES);
        __builtin_prefetch(ahead, 0, 2);
        TYPED(accumulate)(rows, sums, input + k, words, weights);
    }
    UNROLLED for (int i = 0; i < rows; i++) TYPED(finish_linear)(op, sums[i], row + i, panel);
}

static int64_t TYPED(panel_count)(const Op *op) {
    return ceil_div(op->outputs, op->kind == LINEAR_GATED ? PANEL / 2 : PANEL);
}

/* Tasks go by block of rows, then panel, then tile: a block stays in L2 while the weights stream past it. */
static void TYPED(linear)(const Op *op, const Step *step, int64_t task) {
    int64_t tiles = ceil_div(step->rows, TILE_ROWS), panels = TYPED(panel_count)(op);
    int64_t row_bytes = op->inputs * sizeof(STORED), fitting = BLOCK_BYTES / (TILE_ROWS * row_bytes);
    int64_t block_tiles = ceil_div(tiles, ceil_div(tiles, fitting < 16 ? 16 : fitting));
    int64_t first_tile = task / (block_tiles * panels) * block_tiles;
    int64_t height = least(block_tiles, tiles - first_tile), within = task - first_tile * panels;
    int64_t panel = within / height, tile = within % height, row = (first_tile + tile) * TILE_ROWS;

    /* Each tile fetches its share of the next panel, so that memory is read while the arithmetic goes on. */
    int64_t ahead_step = least(64, ceil_div(PANEL * 4, height));
    const char *ahead = (const char *)op->weight + (panel + 1) * row_bytes * PANEL + tile * ahead_step * (row_bytes / 4);
    WITH_CONSTANT_ROWS(least(TILE_ROWS, step->rows - row), TYPED(linear_tile), op, row, panel, ahead, ahead_step);
}

static void TYPED(norm)(const Op *op, int64_t row) {
    int64_t count = op->inputs;
    const float *input = (const float *)op->input + row * count, *weight = op->weight;
    float scale = inverse_rms(input, count, op->epsilon);
    for (int64_t i = 0; i < count; i += LANES) {
        vec scaled = load_upto(input + i, count - i, 0) * scale * load_upto(weight + i, count - i, 0);
        TYPED(put)((STORED *)op->output + row * count + i, scaled, count - i);
    }
}
