/* Matrix products with packed weights: [panel][word of the input][PANEL columns].
 *
 * A task is one tile of TILE_ROWS x PANEL sums, held in registers from the first input to the last. So a row's result
 * never depends on the other rows, or on the number of threads.
 */

INLINE void TYPED(finish_row)(const Op *op, const vec *from, int64_t row, int64_t panel) {
    vec sums[WIDTH];
    UNROLLED for (int j = 0; j < WIDTH; j++)
        sums[j] = op->bias ? from[j] + load(op->bias + panel * PANEL + j * LANES) : from[j];
    if (op->kind == LINEAR_GATED) {
        UNROLLED for (int j = 0; j < WIDTH / 2; j++) {
            int64_t column = panel * (PANEL / 2) + j * LANES;
            vec gated = sums[j] / (1.0f + exp2_of(sums[j] * -LOG2_E, PER_WORD == 2)) * sums[WIDTH / 2 + j];
            TYPED(put)((STORED *)op->output + row * op->outputs + column, gated, op->outputs - column);
        }
        return;
    }
    if (op->kind == LINEAR_GELU) {
        UNROLLED for (int j = 0; j < WIDTH; j++) {
            int64_t column = panel * PANEL + j * LANES;
            vec activated = gelu_of(sums[j], PER_WORD == 2);
            TYPED(put)((STORED *)op->output + row * op->outputs + column, activated, op->outputs - column);
        }
        return;
    }
    UNROLLED for (int j = 0; j < WIDTH; j++) {
        int64_t column = panel * PANEL + j * LANES, left = op->outputs - column;
        float *to = (float *)op->output + row * op->outputs + column;
        store_upto(to, op->kind == LINEAR_ADD ? sums[j] + load_upto(to, left, 0) : sums[j], left);
    }
}

INLINE void TYPED(multiply)(const int rows, const int narrow, Tile *tile) {
    const word *weight = tile->weight;
    const char *ahead = tile->ahead;
    vec sums[TILE_ROWS][WIDTH];
    CLEAR(sums, rows);
    for (int64_t k = 0; k < tile->words; k += 1 + narrow, weight += PANEL, ahead += tile->ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int upper = 0; upper <= narrow; upper++) {
            vec weights[WIDTH];
            if (upper) __asm__("" : "+r"(weight)); /* load them again, as there is no register to keep them in */
            UNROLLED for (int j = 0; j < WIDTH; j++)
                weights[j] = narrow ? half_of(load(weight + j * LANES), upper) : load(weight + j * LANES);
            TYPED(accumulate)(rows, sums, tile->input + k + upper, tile->words, weights);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) { UNROLLED for (int j = 0; j < WIDTH; j++) tile->sums[i][j] = sums[i][j]; }
}

APART void TYPED(stored_tile)(int rows, Tile *tile) { WITH_CONSTANT_ROWS(rows, TYPED(multiply), 0, tile); }

#if PER_WORD == 1
APART void narrow_tile(int rows, Tile *tile) { WITH_CONSTANT_ROWS(rows, multiply_float32, 1, tile); }
#endif

static int64_t TYPED(panel_count)(const Op *op) {
    return ceil_div(op->outputs, op->kind == LINEAR_GATED ? PANEL / 2 : PANEL);
}

/* Words of a panel, for each of its columns. */
INLINE int64_t TYPED(panel_depth)(const Op *op) {
    if (op->format == INT4) return rotated_inputs(op) / BLOCK * INT4_BLOCK_WORDS;
    return op->format == INT8 ? rotated_inputs(op) / 4 : op->inputs / (op->format == NARROW ? 2 : PER_WORD);
}

/* Tasks go by block of rows, then panel, then tile: a block stays in L2 while the weights stream past it. */
static void TYPED(linear)(const Op *op, const Step *step, int64_t task, int64_t stop, Scratch *scratch) {
    static void (*const by_format[])(int, Tile *) = {TYPED(stored_tile), narrow_tile, int8_tile, int4_tile};
    int64_t tiles = ceil_div(step->rows, TILE_ROWS), panels = TYPED(panel_count)(op), depth = TYPED(panel_depth)(op);
    int64_t gated = op->kind == LINEAR_GATED, columns = PANEL >> gated;
    int64_t size = gated || op->kind == LINEAR_GELU ? sizeof(STORED) : sizeof(float);
    Tile tile;
    tile.words = op->format >= INT8 ? quantised_words(op) : op->inputs / PER_WORD;
    tile.blocks = rotated_inputs(op) / BLOCK;
    int64_t block_tiles = ceil_div(tiles, ceil_div(tiles, most(16, ROWS_BYTES / (TILE_ROWS * 4 * tile.words))));
    /* Rows are dealt out evenly, since a tile of one or two takes nearly as long as a full one. */
    int64_t fewest = step->rows / tiles, fuller = step->rows % tiles;
    while (task < stop) {
        int64_t first_tile = task / (block_tiles * panels) * block_tiles;
        int64_t height = least(block_tiles, tiles - first_tile), within = task - first_tile * panels;
        int64_t panel = within / height, turns = depth;
        void (*multiply)(int, Tile *) = by_format[op->format];
        tile.weight = (const word *)op->weight + panel * depth * PANEL;
        tile.scales = op->format == INT8 ? op->scales + panel * PANEL : NULL;
        const char *coming = (const char *)(tile.weight + depth * PANEL);
        if (widens_panels(op, height)) {
            tile.weight = widen_panel(scratch, tile.weight, depth);
            multiply = by_format[AS_STORED], turns = 2 * depth;
        }
        /* Each tile fetches its share of the next panel, so that memory is read while the arithmetic goes on. */
        tile.ahead_step = least(64, ceil_div(depth * PANEL * 4, height * turns));
        if (height == 1 && PANEL * 4 <= 64) coming = (const char *)tile.weight + 4096; /* one stream is the faster */
        for (int64_t number = within % height; number < height && task < stop; number++, task++) {
            int64_t rank = first_tile + number, row = rank * fewest + least(rank, fuller);
            int64_t rows = fewest + (rank < fuller);
            for (int i = 0; i < rows; i++)
                fetch((char *)op->output + ((row + i) * op->outputs + panel * columns) * size, columns * size);
            tile.input = (const word *)op->input + row * tile.words;
            tile.ahead = coming + number * tile.ahead_step * turns;
            multiply(rows, &tile);
            for (int i = 0; i < rows; i++) TYPED(finish_row)(op, tile.sums[i], row + i, panel);
        }
    }
}

static void TYPED(quantise)(const Op *op, int64_t row, float *rotated) {
    const STORED *input = (const STORED *)op->input + row * op->inputs;
    for (int64_t start = 0; start < op->inputs; start += BLOCK) {
        vec block[BLOCK / LANES];
        UNROLLED for (int i = 0; i < BLOCK / LANES; i++)
            block[i] = TYPED(get)(input + start + i * LANES, op->inputs - start - i * LANES);
        rotate(block, op->scales);
        UNROLLED for (int i = 0; i < BLOCK / LANES; i++) store(rotated + start + i * LANES, block[i]);
    }
    round_row((word *)op->output + row * quantised_words(op), rotated, rotated_inputs(op));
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
