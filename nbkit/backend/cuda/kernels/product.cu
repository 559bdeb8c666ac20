// The implicit matrix product under convolutions, transposed convolutions and weight gradients:
//
//   out[rows[m].w + n] = finish(sum over k of A(m, k) B(k, n))
//   A(m, k) = image[rows[m].x + steps[k].x], or zero if that pixel is outside the image
//
// tables.py makes `rows` and `steps`; an entry's y and z add up to the pixel's row and column.
// Each job has its own stretch of both: a transposed convolution has one for each phase of its
// stride. A block computes 64 x COLUMNS results over one slice of k. One thread adds up each in the
// order of k, and the slices are added in their order, so results repeat bit for bit.
//
// Set for each variant: MODE, COLUMNS (8 to 64), VECTOR (floats in a copy: 4 or 1), TF32.
#include "reduce.cuh"
#include "hardware.cuh"

enum Mode { FORWARD, TRANSPOSED, WEIGHTS };

constexpr int BLOCK = 128, ROWS = 64, DEPTH = 32;
constexpr int STAGES = COLUMNS == 64 ? 2 : 3;  // As many tiles in flight as fit in 48 KB.
constexpr int OUTSIDE = -(1 << 29);            // A pixel row that is in no image.

// Warps form a grid, and each has DOWN x ACROSS fragments of 16 x 8 results.
constexpr int WARPS_ACROSS = COLUMNS == 64 ? 2 : 1;
constexpr int DOWN = WARPS_ACROSS, ACROSS = COLUMNS / 8 / WARPS_ACROSS, SUMS = DOWN * ACROSS * 4;
NB_INLINE int sum_at(int i, int j, int e) { return (i * ACROSS + j) * 4 + e; }

// A tile lies in shared memory as it does in global memory, so that copies are whole vectors:
// channels are contiguous, and those run along k in A, except for WEIGHTS, and in B only when
// TRANSPOSED. The padding puts the 32 reads of a fragment in 32 different banks.
constexpr bool A_ALONG_K = MODE != WEIGHTS, B_ALONG_K = MODE == TRANSPOSED;
constexpr int A_SIZE = A_ALONG_K ? ROWS * (DEPTH + 4) : DEPTH * (ROWS + 8);
constexpr int PITCH = COLUMNS == 8 ? 8 : COLUMNS + 8;
constexpr int B_SIZE = B_ALONG_K ? COLUMNS * (DEPTH + 4) : DEPTH * PITCH;
NB_INLINE int a_at(int m, int k) { return A_ALONG_K ? m * (DEPTH + 4) + k : k * (ROWS + 8) + m; }
NB_INLINE int b_at(int k, int n) { return B_ALONG_K ? n * (DEPTH + 4) + k : k * PITCH + n; }

// What a thread copies of a tile: at one k, every `stride`-th row or column from `first`.
template <bool ALONG_K>
struct Share {
  static constexpr int PER_LINE = ALONG_K ? DEPTH / VECTOR : BLOCK / DEPTH;
  static constexpr int stride = ALONG_K ? BLOCK / PER_LINE : PER_LINE * VECTOR;
  int k, first;

  __device__ explicit Share(int thread)
      : k(ALONG_K ? thread % PER_LINE * VECTOR : thread / PER_LINE),
        first(ALONG_K ? thread / PER_LINE : thread % PER_LINE * VECTOR) {}
};

// `m` and `n` are this lane's first row and column of results; g and t are as in hardware.cuh.
NB_INLINE void multiply(float (&sums)[SUMS], const float* a, const float* b, int m, int n,
                        int g, int t) {
#if TF32
#pragma unroll
  for (int slice = 0; slice < DEPTH; slice += 8) {
    const int k = slice + t;
    unsigned left[DOWN][4], right[ACROSS][2];
#pragma unroll
    for (int i = 0; i < DOWN; ++i)
#pragma unroll
      for (int e = 0; e < 4; ++e) left[i][e] = to_tf32(a[a_at(m + 16 * i + e % 2 * 8, k + e / 2 * 4)]);
#pragma unroll
    for (int j = 0; j < ACROSS; ++j)
#pragma unroll
      for (int e = 0; e < 2; ++e) right[j][e] = to_tf32(b[b_at(k + 4 * e, n - 2 * t + 8 * j + g)]);
#pragma unroll
    for (int i = 0; i < DOWN; ++i)
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) mma_tf32(sums + sum_at(i, j, 0), left[i], right[j]);
  }
#else
#pragma unroll 8
  for (int k = 0; k < DEPTH; ++k)
#pragma unroll
    for (int i = 0; i < DOWN; ++i)
#pragma unroll
      for (int j = 0; j < ACROSS; ++j)
#pragma unroll
        for (int e = 0; e < 4; ++e)
          sums[sum_at(i, j, e)] = fmaf(a[a_at(m + 16 * i + e / 2 * 8, k)],
                                       b[b_at(k, n + 8 * j + e % 2)], sums[sum_at(i, j, e)]);
#endif
}

// A weight gradient's launch has further blocks for the bias's gradient: the sums of the columns of
// a matrix. Each takes eight columns, from `left`, over one slice of the rows.
NB_INLINE void sum_columns(const float* matrix, int count, int columns, int left, float* out,
                           float* parts, unsigned* arrivals, int set, int slice, int slices) {
  constexpr int LANES = 8, TOGETHER = BLOCK / LANES;
  const int column = left + threadIdx.x % LANES, part = threadIdx.x / LANES;
  float sum[SUMS] = {};  // Only the first is used, but all sets must be of one size.
  if (column < columns)
#pragma unroll 8
    for (int row = slice * TOGETHER + part; row < count; row += slices * TOGETHER)
      sum[0] += matrix[row * columns + column];
  sum[0] = combine_threads<false>(sum[0], part, TOGETHER, LANES);
  if (combine_blocks<BLOCK, 0>(sum, parts, arrivals, set, slice, slices) && !part && column < columns)
    out[column] = sum[0];
}

// A job is (first row, rows, first step, steps). B(k, n) is matrix[steps[k].w + n * column_stride]
// when TRANSPOSED, and otherwise row k of a matrix with `columns` columns.
extern "C" __global__ void __launch_bounds__(BLOCK) product(
    const int4* jobs, const int4* rows, const int4* steps, const float* image, const float* matrix,
    float* out, float* parts, unsigned* arrivals, int slices, int height, int width, int columns,
    int column_stride, const float* bias, const float* addend, const float* gates, int curve,
    float slope, int gate_curve, float gate_slope, const float* summed, float* column_sums,
    int summed_rows, int summed_columns) {
  __shared__ __align__(16) float a_tiles[STAGES * A_SIZE];
  __shared__ __align__(16) float b_tiles[STAGES * B_SIZE];
  __shared__ int4 own_rows[ROWS];

  const int4 nowhere = {0, OUTSIDE, 0, -1};
  int4 job = jobs[blockIdx.z / slices];
  const int thread = threadIdx.x, top = blockIdx.x * ROWS, left = blockIdx.y * COLUMNS;
  const int slice = blockIdx.z % slices;
  const int set = (blockIdx.z / slices * gridDim.x + blockIdx.x) * gridDim.y + blockIdx.y;
  if (top >= job.y) {
    const int first = 8 * ((top - job.y) / ROWS * gridDim.y + blockIdx.y);
    if (MODE == WEIGHTS && first < summed_columns)
      sum_columns(summed, summed_rows, summed_columns, first, column_sums, parts, arrivals, set, slice, slices);
    return;
  }
  const long long tiles = (job.w + DEPTH - 1) / DEPTH;
  const int begin = DEPTH * int(tiles * slice / slices), end = DEPTH * int(tiles * (slice + 1) / slices);
  job.z += begin, job.w = (end < job.w ? end : job.w) - begin;
  if (thread < ROWS) own_rows[thread] = top + thread < job.y ? rows[job.x + top + thread] : nowhere;
  __syncthreads();

  const Share<A_ALONG_K> from_a(thread);
  const Share<B_ALONG_K> from_b(thread);
  auto step_at = [&](int k) { return k < job.w ? steps[job.z + k] : nowhere; };
  int4 step = step_at(from_a.k);

  auto fetch = [&](int tile) {
    float *a = a_tiles + tile % STAGES * A_SIZE, *b = b_tiles + tile % STAGES * B_SIZE;
    const int k = tile * DEPTH + from_b.k;
    if (tile * DEPTH < job.w) {
#pragma unroll
      for (int i = 0; i < ROWS / from_a.stride; ++i) {
        const int m = from_a.first + i * from_a.stride;
        const int4 row = own_rows[m];
        const bool valid = unsigned(row.y + step.y) < unsigned(height) &&
                           unsigned(row.z + step.z) < unsigned(width);
        copy_async<VECTOR>(a + a_at(m, from_a.k), image + (valid ? row.x + step.x : 0), valid);
      }
#pragma unroll
      for (int i = 0; i * from_b.stride < COLUMNS; ++i) {
        const int n = from_b.first + i * from_b.stride;
        if (from_b.stride > COLUMNS && n >= COLUMNS) break;
        const bool valid = k < job.w && left + n < columns;
        const int at = !valid      ? 0
                       : B_ALONG_K ? step.w + (left + n) * column_stride
                                   : (job.z + k) * columns + left + n;
        copy_async<VECTOR>(b + b_at(from_b.k, n), matrix + at, valid);
      }
      step = step_at((tile + 1) * DEPTH + from_a.k);  // A tile ahead, to hide its latency.
    }
    commit_copies();
  };

  const int warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
  const int m = warp / WARPS_ACROSS * DOWN * 16 + g, n = warp % WARPS_ACROSS * ACROSS * 8 + 2 * t;
  float sums[SUMS] = {};
#pragma unroll 1
  for (int tile = 0; tile < STAGES - 1; ++tile) fetch(tile);
  for (int tile = 0; tile * DEPTH < job.w; ++tile) {
    await_copies<STAGES - 2>();
    __syncthreads();  // This tile has arrived, and every warp has finished with the last.
    fetch(tile + STAGES - 1);
    multiply(sums, a_tiles + tile % STAGES * A_SIZE, b_tiles + tile % STAGES * B_SIZE, m, n, g, t);
  }
  if (!combine_blocks<BLOCK, 0>(sums, parts, arrivals, set, slice, slices)) return;

  // The results pass through shared memory, so that a warp finishes and stores whole rows.
  constexpr int AT_ONCE = BLOCK / COLUMNS, BATCH = 4;
  static_assert(ROWS * PITCH <= STAGES * A_SIZE);
  float* results = a_tiles;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < DOWN; ++i)
#pragma unroll
    for (int j = 0; j < ACROSS; ++j)
#pragma unroll
      for (int e = 0; e < 4; ++e)
        results[(m + 16 * i + e / 2 * 8) * PITCH + n + 8 * j + e % 2] = sums[sum_at(i, j, e)];
  __syncthreads();

  const int column = left + thread % COLUMNS;
  if (column >= columns) return;
  const float offset = bias ? bias[column] : 0.f;
#pragma unroll 1
  for (int first = thread / COLUMNS; first < ROWS; first += BATCH * AT_ONCE) {
    int places[BATCH];
    float added[BATCH], gated[BATCH];  // Loaded together, so that their latencies overlap.
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      places[i] = own_rows[first + i * AT_ONCE].w;
      added[i] = MODE != WEIGHTS && addend && places[i] >= 0 ? addend[places[i] + column] : 0.f;
      gated[i] = MODE != WEIGHTS && gates && places[i] >= 0 ? gates[places[i] + column] : 0.f;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      float value = results[(first + i * AT_ONCE) * PITCH + thread % COLUMNS];
      if (MODE != WEIGHTS) {
        value = activate(curve, slope, value + offset + added[i]);
        if (gates) value = gate(gate_curve, gate_slope, value, gated[i]);
      }
      if (places[i] >= 0) out[places[i] + column] = value;
    }
  }
}
