/* The library's entry points: choose an instruction set, and run a list of ops on several threads.
 *
 * It is loaded with ctypes, which releases the GIL, so it needs neither Python's headers nor torch's.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "ops.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#define EXPORT __attribute__((visibility("default")))

extern const Kernels avx512_bf16_kernels[2], avx512_vnni_kernels[2], avx512_kernels[2], avx2_kernels[2],
    neon_dot_kernels[2], neon_kernels[2], plain_kernels[2];

/* The named variant's kernels, or NULL if this CPU cannot run them. */
EXPORT const Kernels *jetfarm_kernels(const char *name, int bfloat16) {
#ifdef __x86_64__
    unsigned a = 0, b, c, d;
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    int avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    int vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    int dot = vnni && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
    if (dot && !strcmp(name, "avx512_bf16")) return avx512_bf16_kernels + bfloat16;
    if (vnni && !strcmp(name, "avx512_vnni")) return avx512_vnni_kernels + bfloat16;
    if (avx512 && !strcmp(name, "avx512")) return avx512_kernels + bfloat16;
    if (avx2 && !strcmp(name, "avx2")) return avx2_kernels + bfloat16;
#endif
#if HAS_NEON_DOT_VARIANT
#ifdef __linux__
    int dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
    int dot = 1;
#endif
    if (dot && !strcmp(name, "neon_dot")) return neon_dot_kernels + bfloat16;
#endif
#ifdef __aarch64__
    if (!strcmp(name, "neon")) return neon_kernels + bfloat16;
#endif
    return strcmp(name, "plain") ? NULL : plain_kernels + bfloat16;
}

EXPORT int jetfarm_panel_columns(const Kernels *kernels) { return kernels->panel_columns; }

typedef struct {
    _Atomic int64_t value;
    char rest_of_cache_line[56];
} Counter;

typedef struct {
    const Kernels *kernels;
    const Op *ops;
    const Step *step;
    int op_count, threads;
    Counter *counters; /* for each op: the tasks taken from each thread's share, then the tasks finished */
    char *scratch;
    size_t scratch_bytes; /* of each thread */
    Alarm *alarm;
    int64_t *spent_ns; /* by kind of op */
    atomic_int arrivals, stopped;
} Team;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int is_ringing(Alarm *alarm) {
    if (!alarm) return 0;
    if (atomic_load_explicit(&alarm->rung, memory_order_relaxed)) return 1;
    int64_t due_ns = atomic_load_explicit(&alarm->due_ns, memory_order_relaxed);
    return due_ns && now_ns() >= due_ns;
}

/* Tasks are short, so a long wait means that another process has a teammate's core: sleep, and let it have ours. */
static void await_count(Counter *counter, int64_t count) {
    for (int64_t spins = 0; atomic_load_explicit(&counter->value, memory_order_acquire) < count; spins++) {
        if (spins > 4000) nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
#ifdef __x86_64__
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
}

/* A thread works through its own run of each op's tasks, then helps with the others'. It waits for tasks and never
 * for threads, so one that starts late, or never, holds nobody up. It finishes every task that it takes, so the
 * counters say exactly where a stopped run goes on. */
static void work(void *shared) {
    Team *team = shared;
    int threads = team->threads, self = atomic_fetch_add(&team->arrivals, 1);
    int64_t since_ns = now_ns();
    for (int number = 0; number < team->op_count; number++) {
        const Op *op = team->ops + number;
        Scratch scratch = {team->scratch + self * team->scratch_bytes, NULL};
        Counter *counters = team->counters + number * (threads + 1);
        int64_t total = team->kernels->count(op, team->step), finished = 0;
        for (int turn = 0; turn < threads; turn++) {
            int share = (self + turn) % threads;
            int64_t first = total * share / threads, size = total * (share + 1) / threads - first;
            /* An atomic add waits for every earlier store, so tasks are taken several at a time until near the end. */
            for (int64_t left; (left = size - atomic_load_explicit(&counters[share].value, memory_order_relaxed)) > 0;) {
                int64_t count = left > 128 ? 32 : (left + 3) / 4;
                if (op->kind == ATTEND && count > 2) count = 2; /* long tasks, and an alarm must not wait */
                int64_t task = atomic_fetch_add_explicit(&counters[share].value, count, memory_order_relaxed);
                if (task >= size) break;
                if (count > size - task) count = size - task;
                team->kernels->run(op, team->step, first + task, first + task + count, &scratch);
                finished += count;
                if (is_ringing(team->alarm)) {
                    atomic_fetch_add_explicit(&counters[threads].value, finished, memory_order_release);
                    team->stopped = 1;
                    return;
                }
            }
        }
        if (finished) atomic_fetch_add_explicit(&counters[threads].value, finished, memory_order_release);
        await_count(counters + threads, total);
        if (self == 0) {
            int64_t elapsed_ns = now_ns() - since_ns;
            team->spent_ns[op->kind] += elapsed_ns, since_ns += elapsed_ns;
        }
    }
}

static void *work_in_thread(void *team) {
    work(team);
    return NULL;
}

static void work_in_new_threads(Team *team) {
    pthread_t helpers[team->threads];
    int started = 0;
    while (started < team->threads - 1 && !pthread_create(helpers + started, NULL, work_in_thread, team)) started++;
    work(team);
    while (started) pthread_join(helpers[--started], NULL);
}

typedef void Parallel(void (*function)(void *), void *data, unsigned threads, unsigned flags);

/* `parallel` is GOMP_parallel from torch's OpenMP runtime, or NULL. Its idle threads spin, so a pool of our own
 * would fight them for the cores. `counters` are op_count * (threads + 1), and start as zeros. `alarm` may be NULL.
 * Each op's time is added to `spent_ns`, at its kind.
 * Returns 0 when done, -1 if memory ran out, or 1 if the alarm stopped it: the same call then does the rest. */
EXPORT int jetfarm_run_ops(const Kernels *kernels, const Op *ops, int op_count, const Step *step, int threads,
                           Parallel *parallel, Counter *counters, Alarm *alarm, int64_t *spent_ns) {
    size_t size = 64;
    for (int number = 0; number < op_count; number++) {
        size_t wanted = (kernels->scratch_bytes(ops + number, step) + 63) / 64 * 64;
        size = wanted > size ? wanted : size;
    }
    void *memory;
    if (posix_memalign(&memory, 64, threads * size)) return -1;
    Team team = {kernels, ops, step, op_count, threads, counters, memory, size, alarm, spent_ns, 0, 0};
    if (parallel && threads > 1)
        parallel(work, &team, threads, 0);
    else
        work_in_new_threads(&team);
    free(memory);
    return team.stopped;
}
