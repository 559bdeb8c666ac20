#if defined(__x86_64__)
#include <immintrin.h>

// Included first, so that the standard library stays code that any processor can run.
#include "program.hpp"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define NB_ISA avx2
#define NB_LANES 8
#define NB_REGISTERS 16
#include "kernels.hpp"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
