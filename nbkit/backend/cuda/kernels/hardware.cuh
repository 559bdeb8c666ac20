// The instructions that have no C spelling. An emulator supplies its own.
#ifndef NB_EMULATED

// Starts to copy FLOATS (1 or 4) to shared memory, or zeros if not `valid`. Before sm_80 there is
// no asynchronous copy, and it is done at once.
template <int FLOATS>
NB_INLINE void copy_async(float* to, const float* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  unsigned shared = unsigned(__cvta_generic_to_shared(to));
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               :
               : "r"(shared), "l"(__cvta_generic_to_global(from)), "n"(4 * FLOATS),
                 "r"(valid ? 4 * FLOATS : 0)
               : "memory");
#else
  if constexpr (FLOATS == 4)
    *reinterpret_cast<float4*>(to) = valid ? *reinterpret_cast<const float4*>(from) : float4{};
  else
    *to = valid ? *from : 0.f;
#endif
}

// Closes a group of copies.
NB_INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most the newest PENDING groups of this thread are unfinished.
template <int PENDING>
NB_INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
#endif
}

#if __CUDA_ARCH__ >= 800
NB_INLINE unsigned to_tf32(float x) {
  unsigned rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

// A whole warp computes c (16 x 8) += a (16 x 8) b (8 x 8). Lane 4 g + t holds
//   a: (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
//   b: (t, g), (t + 4, g)
//   c: (g, 2 t), (g, 2 t + 1), (g + 8, 2 t), (g + 8, 2 t + 1)
// as CUTLASS's mma_traits_sm80.hpp gives it for SM80_16x8x8_F32TF32TF32F32_TN.
NB_INLINE void mma_tf32(float* c, const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

#endif
