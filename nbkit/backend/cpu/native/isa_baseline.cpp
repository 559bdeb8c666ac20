// What every processor of the architecture has: SSE2 on x86-64, NEON on Arm.
#if defined(__aarch64__)
#include <arm_neon.h>
#define NB_REGISTERS 32
#else
#define NB_REGISTERS 16
#endif

#include "program.hpp"

#define NB_ISA baseline
#define NB_LANES 4
#include "kernels.hpp"
