#include "ops.h"

#define VARIANT plain_kernels
#define LANES 4
#define WIDTH 2
#define BFLOAT16_DOT 0
#include "kernels.h"
