#include "ops.h"

#if HAS_NEON_DOT_VARIANT
#ifndef __ARM_FEATURE_DOTPROD
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif
#include <arm_neon.h>

#define VARIANT neon_dot_kernels
#define LANES 4
#define WIDTH 4
#define NEON_DOT 1
#include "kernels.h"
#endif
