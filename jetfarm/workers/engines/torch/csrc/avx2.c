#include "ops.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define VARIANT avx2_kernels
#define LANES 8
#define WIDTH 2
#define AVX2 1
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
