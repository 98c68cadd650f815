/* What Python hands to the CPU kernels. native.py mirrors these structures field by field.
 *
 * Weights, the KV cache and the inputs of matrix products are "stored" as float32 or bfloat16; all else is float32.
 * A "word" is 32 bits of stored numbers: one float32, or two bfloat16 that are neighbours along the summed axis.
 */
#ifndef JETFARM_OPS_H
#define JETFARM_OPS_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { PAGE_TOKENS = 16, TILE_ROWS = 6, MAX_HEAD_DIM = 512 };

enum Kind {
    NORM,         /* stored output = RMSNorm(input) * weight */
    LINEAR,       /* output = stored input x weight + bias */
    LINEAR_ADD,   /* output += the same */
    LINEAR_GATED, /* stored output = silu(gate) * up, where each panel is half gate and half up */
    STORE,        /* input is [q | k | v]: norm and rotate it, put q in the stored output and k and v in the cache */
    COPY,         /* copy the starts of pages within the cache */
    ATTEND,       /* stored output = attention of the stored queries over the cache */
    PICK,         /* int32 output = each row's sampled token, or -1 where the logits are not numbers */
    LOG_TOTAL,    /* output = each row's log-sum-exp */
};

typedef struct {
    int64_t kind, inputs, outputs, window;
    const void *input;
    void *output;
    const void *weight;
    const float *bias, *q_norm, *k_norm;
    void *cache; /* one layer's: [kv head][page][keys, values] */
    float epsilon, scale, cap;
} Op;

/* Up to TILE_ROWS queries of one sequence that read the same KV head. Query q belongs to row q / group. */
typedef struct {
    int32_t first_query, queries, table;
} Tile;

typedef struct {
    int32_t source, target, tokens;
} Copy;

typedef struct {
    int64_t rows, tile_count, copy_count, longest, heads, kv_heads, head_dim, pages;
    const int32_t *positions, *slots, *tables;
    const Tile *tiles;
    const Copy *copies;
    const float *cos, *sin, *temperatures;
    const uint64_t *noise_keys;
} Step;

/* Asks a run to stop between two tasks: now, or at a time on CLOCK_MONOTONIC. Zeros ask nothing. */
typedef struct {
    _Atomic int64_t rung, due_ns;
} Alarm;

/* One instruction set with one stored type. An op is cut into tasks that may run in any order, on any thread. */
typedef struct {
    int panel_columns;
    int64_t (*count)(const Op *, const Step *);
    void (*run)(const Op *, const Step *, int64_t task, void *scratch);
} Kernels;

/* Floats between two queries' scores: whole groups of four pages, and no power of two, which would alias in L1. */
static inline int64_t score_stride(const Step *step) { return (step->longest + 127) / 128 * 128 + 96; }

static inline size_t scratch_bytes(const Step *step) { return 2 * TILE_ROWS * score_stride(step) * sizeof(float); }

#endif
