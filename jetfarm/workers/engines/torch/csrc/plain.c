#include "ops.h"

#define VARIANT plain_kernels
#define LANES 4
#define WIDTH 2
#include "kernels.h"
