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

/* Older releases of clang hide Arm's dot product unless the whole build may use it, as it may on Apple's CPUs. */
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && !defined(__clang__)))
#define HAS_NEON_DOT_VARIANT 1
#endif

enum { PAGE_TOKENS = 16, TILE_ROWS = 6, MAX_HEAD_DIM = 512, MAX_TASK_QUERIES = 48 };

/* Quantised inputs and weights are rotated in blocks, and int4 weights have a scale for each group. */
enum { BLOCK = 64, GROUP = 32 };

/* How a product's weights are kept. */
enum Format {
    AS_STORED,
    NARROW, /* bfloat16, under float32 inputs and arithmetic */
    INT8,   /* this and the next take the output of QUANTISE as their input */
    INT4,
};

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
    QUANTISE,     /* output = each stored row, rotated and rounded to bytes */
    LINEAR_GELU,  /* stored output = gelu(stored input x weight + bias) */
    LAYER_NORM,   /* input = LayerNorm(input) * weight + bias in place, and stored output = the same */
    SELF_ATTEND,  /* input is [q | k | v]: stored output = attention within each text, plus any bias, which is
                   * [head][key - query], from 1 - window to window - 1 */
};

typedef struct {
    int64_t kind, inputs, outputs, window, format;
    const void *input;
    void *output;
    const void *weight;
    const float *bias, *scales, *q_norm, *k_norm;
    void *cache; /* one layer's: [kv head][page][keys, values] */
    float epsilon, scale, cap;
} Op;

/* A row that attends, and where its sequence's pages start in `tables`. */
typedef struct {
    int32_t row, table;
} Reader;

typedef struct {
    int32_t source, target, tokens;
} Copy;

/* Some queries of the text that has `length` rows from `row` on. */
typedef struct {
    int32_t row, length, first_query, queries;
} Piece;

typedef struct {
    int64_t rows, reader_count, task_queries, copy_count, longest, heads, kv_heads, head_dim, pages;
    const int32_t *positions, *slots, *tables;
    const Reader *readers;
    const Copy *copies;
    const float *cos, *sin, *temperatures;
    const uint64_t *noise_keys;
    const Piece *pieces;
    int64_t piece_count;
} Step;

/* Asks a run to stop between two tasks: now, or at a time on CLOCK_MONOTONIC. Zeros ask nothing. */
typedef struct {
    _Atomic int64_t rung, due_ns;
} Alarm;

/* One thread's working memory. */
typedef struct {
    void *memory;
    const void *widened; /* the panel of weights that it holds, if any */
} Scratch;

/* One instruction set with one stored type. An op is cut into tasks that may run in any order, on any thread. */
typedef struct {
    int panel_columns;
    size_t (*scratch_bytes)(const Op *, const Step *);
    int64_t (*count)(const Op *, const Step *);
    void (*run)(const Op *, const Step *, int64_t first_task, int64_t stop_task, Scratch *);
} Kernels;

#endif
