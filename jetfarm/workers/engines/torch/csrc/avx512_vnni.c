#include "ops.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")
#endif

#define VARIANT avx512_vnni_kernels
#define LANES 16
#define WIDTH 4
#define AVX512 1
#define VNNI 1
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
