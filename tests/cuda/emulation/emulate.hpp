// Lets a C++ compiler run a .cu file: one fiber for each thread of a block, one block at a time.
//
// It is as unhelpful as the hardware may be. A warp runs on alone until it meets a barrier, in
// rising or falling order; shared memory starts as NaN; an asynchronous copy lands only when it is
// waited for. It does not see races between blocks, and cannot vouch for mma's lane layout.
#include <math.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <utility>

#define NB_EMULATED
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#ifdef __SANITIZE_ADDRESS__  // It guards only those globals that have no section of their own.
#define __shared__ static
#else
#define __shared__ static __attribute__((section("shared")))
extern char __start_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared[] __attribute__((weak, visibility("hidden")));
#endif

struct alignas(16) int4 { int x, y, z, w; };
struct Dim { unsigned x, y, z; };
static Dim threadIdx, blockIdx, gridDim;

namespace emu {

#if defined(__x86_64__)  // Thirty times as fast as ucontext, which makes a system call.
struct Context { void* stack; };
extern "C" void emu_switch(Context* from, Context* to);
asm(".text\n.hidden emu_switch\nemu_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");
static void prepare(Context& context, char* stack, size_t size, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + size);
  top[-2] = reinterpret_cast<void*>(entry);
  context.stack = top - 8;
}
#else
using Context = ucontext_t;
static void emu_switch(Context* from, Context* to) { swapcontext(from, to); }
static void prepare(Context& context, char* stack, size_t size, void (*entry)()) {
  getcontext(&context);
  context.uc_stack = {stack, 0, size};
  makecontext(&context, entry, 0);
}
#endif

enum State { READY, AT_MMA, AT_BARRIER, DONE };
struct Copy { float* to; const float* from; int floats, group; };
struct Fiber {
  Context context;
  State state;
  Copy copies[128];
  int pending, groups;
  float* c;
  const unsigned *a, *b;
  alignas(64) char stack[32768];
};

static Fiber fibers[256], *current;
static Context scheduler;
static const char* problem;
static void (*body)();

static void yield(State state) {
  current->state = state;
  emu_switch(&current->context, &scheduler);
}

static float as_float(unsigned bits) {
  float value;
  bits &= 0xffffe000u;
  memcpy(&value, &bits, 4);
  return value;
}

// CUTLASS describes fragments as strides into column-major matrices, which this follows.
static void mma(Fiber* lanes) {
  float a[128], b[64];
  for (int lane = 0; lane < 32; ++lane) {
    for (int v = 0; v < 4; ++v)
      a[lane % 4 * 16 + lane / 4 + v % 2 * 8 + v / 2 * 64] = as_float(lanes[lane].a[v]);
    for (int v = 0; v < 2; ++v) b[lane % 4 * 8 + lane / 4 + v * 32] = as_float(lanes[lane].b[v]);
  }
  for (int lane = 0; lane < 32; ++lane)
    for (int v = 0; v < 4; ++v) {
      int at = lane % 4 * 32 + lane / 4 + v % 2 * 16 + v / 2 * 8;
      for (int k = 0; k < 8; ++k) lanes[lane].c[v] += a[at % 16 + 16 * k] * b[at / 16 + 8 * k];
    }
}

static void run_warp(int warp, bool falling) {
  Fiber* lanes = fibers + 32 * warp;
  for (;;) {
    int at_mma = 0;
    for (int i = 0; i < 32; ++i) {
      current = lanes + (falling ? 31 - i : i);
      threadIdx.x = unsigned(current - fibers);
      if (current->state == READY) emu_switch(&scheduler, &current->context);
      at_mma += current->state == AT_MMA;
    }
    if (at_mma != 32) {
      if (at_mma) problem = "only part of a warp reached mma";
      return;
    }
    mma(lanes);
    for (int i = 0; i < 32; ++i) lanes[i].state = READY;
  }
}

static void run_block(int threads, bool falling) {
#ifndef __SANITIZE_ADDRESS__
  if (__start_shared) memset(__start_shared, 0xff, __stop_shared - __start_shared);
#endif
  for (Fiber* f = fibers; f < fibers + threads; ++f) {
    f->state = READY, f->pending = f->groups = 0;
    prepare(f->context, f->stack, sizeof f->stack, [] { body(), yield(DONE); });
  }
  for (int waiting = 1; waiting && !problem;) {
    for (int w = 0; w < threads / 32; ++w) run_warp(falling ? threads / 32 - 1 - w : w, falling);
    waiting = 0;
    for (Fiber* f = fibers; f < fibers + threads; ++f)
      if (f->state == AT_BARRIER) f->state = READY, ++waiting;
    if (waiting && waiting != threads) problem = "only part of a block reached a barrier";
  }
}

// `shape` is the grid, the block's size, and whether to go in falling order.
template <class... A, size_t... I>
const char* launch(void (*kernel)(A...), const int* shape, void** values, const int* sizes,
                   int count, std::index_sequence<I...>) {
  if (count != sizeof...(A) || ((sizes[I] != sizeof(A)) || ...)) return "wrong argument sizes";
  if (shape[3] % 32 || shape[3] > 256) return "unsupported block size";
  static void (*chosen)(A...);
  static void** arguments;
  chosen = kernel, arguments = values, problem = nullptr;
  body = [] { chosen(*static_cast<A*>(arguments[I])...); };
  gridDim = {unsigned(shape[0]), unsigned(shape[1]), unsigned(shape[2])};
  for (unsigned i = 0, all = shape[0] * shape[1] * shape[2]; i < all; ++i) {
    unsigned block = shape[4] ? all - 1 - i : i;
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    run_block(shape[3], shape[4]);
  }
  return problem;
}

template <class... A>
const char* launch(void (*kernel)(A...), const int* shape, void** values, const int* sizes, int count) {
  return launch(kernel, shape, values, sizes, count, std::index_sequence_for<A...>());
}

}  // namespace emu

#define EXPORT_KERNEL(name)                                                       \
  extern "C" __attribute__((visibility("default"))) const char* launch_##name(    \
      const int* shape, void** values, const int* sizes, int count) {             \
    return emu::launch(name, shape, values, sizes, count);                        \
  }

static void __syncthreads() { emu::yield(emu::AT_BARRIER); }

static void __threadfence() {}
static float __ldcg(const float* from) { return *from; }
static unsigned atomicInc(unsigned* count, unsigned last) {
  const unsigned old = *count;
  *count = old >= last ? 0 : old + 1;
  return old;
}

static float __fadd_rn(float a, float b) { return a + b; }
static float __fmul_rn(float a, float b) { volatile float rounded = a * b; return rounded; }
static float __fdiv_rn(float a, float b) { return a / b; }
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

static unsigned to_tf32(float x) {  // To nearest, ties away from zero.
  unsigned bits;
  memcpy(&bits, &x, 4);
  return x == x ? (bits + 0x1000u) & 0xffffe000u : 0x7fffe000u;
}

static void mma_tf32(float* c, const unsigned (&a)[4], const unsigned (&b)[2]) {
  emu::current->c = c, emu::current->a = a, emu::current->b = b;
  emu::yield(emu::AT_MMA);
}

template <int FLOATS>
static void copy_async(float* to, const float* from, bool valid) {
  if ((uintptr_t(to) | uintptr_t(from)) % (4 * FLOATS)) emu::problem = "a misaligned copy";
  emu::Fiber& f = *emu::current;
  for (int i = 0; i < FLOATS; ++i) to[i] = NAN;  // It may land at any time from now on.
  f.copies[f.pending++] = {to, valid ? from : nullptr, FLOATS, f.groups};
}

static void commit_copies() { ++emu::current->groups; }

template <int PENDING>
static void await_copies() {
  emu::Fiber& f = *emu::current;
  int left = 0;
  for (int n = 0; n < f.pending; ++n) {
    emu::Copy copy = f.copies[n];
    if (copy.group >= f.groups - PENDING) f.copies[left++] = copy;
    else
      for (int i = 0; i < copy.floats; ++i) copy.to[i] = copy.from ? copy.from[i] : 0.f;
  }
  f.pending = left;
}
