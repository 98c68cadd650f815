#include "ops.h"

/* Every 64-bit Arm CPU has NEON, with 32 registers, and the compiler uses it for 128-bit vectors unasked. */
#ifdef __aarch64__
#define VARIANT neon_kernels
#define LANES 4
#define WIDTH 4
#include "kernels.h"
#endif
