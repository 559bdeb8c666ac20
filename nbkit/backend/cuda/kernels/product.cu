// The implicit matrix product under convolutions, both their gradients, and stacks of products:
//
//   out[rows[m].w + n] = finish(sum over k of A(m, k) B(k, n))
//   A(m, k) = image[rows[m].x + steps[k].x], or zero if that pixel is outside the image
//
// tables.py makes `rows` and `steps`; an entry's y and z add up to the pixel's line and column.
// Each job has its own stretch of both: a transposed convolution has one for each phase of its
// stride, and a stack one for each matrix. A block computes 64 x COLUMNS results over one slice of
// k. One thread adds up each in the order of k, and the slices are added in their order, so results
// repeat bit for bit.
//
// Set for each variant: MODE, COLUMNS (8 to 64), VECTOR (values in a copy of A: 16 bytes of them,
// or 1), BF16, TENSOR_CORES.
#include "reduce.cuh"
#include "multiply.cuh"

enum Mode { FORWARD, TRANSPOSED, WEIGHTS };

constexpr int BLOCK = 128, ROWS = 64, DEPTH = 32;
constexpr int STAGES = BF16 ? 4 : COLUMNS == 64 ? 2 : 3;  // As many tiles in flight as fit in 48 KB.
constexpr int OUTSIDE = -(1 << 29);                       // A line that is in no image.

// Warps form a grid, and each has DOWN x ACROSS fragments of 16 x 8 results.
constexpr int WARPS_ACROSS = COLUMNS == 64 ? 2 : 1;
constexpr int DOWN = WARPS_ACROSS, ACROSS = COLUMNS / 8 / WARPS_ACROSS, SUMS = DOWN * ACROSS * 4;

// A tile lies in shared memory as it does in global memory, so that copies are whole vectors:
// channels are contiguous, and those run along k in A, except for WEIGHTS, and in B only when
// TRANSPOSED. The padding puts the 32 reads of a fragment in 32 different banks.
constexpr bool A_ALONG_K = MODE != WEIGHTS, B_ALONG_K = MODE == TRANSPOSED;
constexpr int PITCH = COLUMNS == 8 ? 8 : COLUMNS + 8;
constexpr int A_PITCH = A_ALONG_K ? DEPTH + WIDE : ROWS + 8, A_SIZE = (A_ALONG_K ? ROWS : DEPTH) * A_PITCH;
constexpr int B_PITCH = B_ALONG_K ? DEPTH + WIDE : PITCH, B_SIZE = (B_ALONG_K ? COLUMNS : DEPTH) * B_PITCH;
using TileA = Tile<Value, A_ALONG_K, A_PITCH>;
using TileB = Tile<Value, B_ALONG_K, B_PITCH>;

// What a thread copies of a tile: at one k, every `stride`-th row or column from `first`.
template <bool ALONG_K, int COUNT>
struct Share {
  static constexpr int PER_LINE = ALONG_K ? DEPTH / COUNT : BLOCK / DEPTH;
  static constexpr int stride = ALONG_K ? BLOCK / PER_LINE : PER_LINE * COUNT;
  int k, first;

  __device__ explicit Share(int thread)
      : k(ALONG_K ? thread % PER_LINE * COUNT : thread / PER_LINE),
        first(ALONG_K ? thread / PER_LINE : thread % PER_LINE * COUNT) {}
};

// Starts to copy a thread's share of a tile of B, whose elements are `k_stride` and `n_stride` apart
// from `start` on. It has `depth` steps and `columns` columns, and zeros beyond.
template <int COUNT>
NB_INLINE void fetch_b(TileB b, const Value* matrix, int start, int k_stride, int n_stride, int depth, int columns) {
  const Share<B_ALONG_K, COUNT> own(threadIdx.x);
#pragma unroll
  for (int i = 0; i * own.stride < COLUMNS; ++i) {
    const int n = own.first + i * own.stride;
    if (own.stride > COLUMNS && n >= COLUMNS) break;
    const bool valid = own.k < depth && n < columns;
    copy_async<COUNT>(&b(n, own.k), matrix + (valid ? start + own.k * k_stride + n * n_stride : 0), valid);
  }
}

// A weight gradient's launch has further blocks for the bias's gradient: the sums of the columns of
// a matrix. Each takes eight columns, from `left`, over one slice of the rows.
NB_INLINE void sum_columns(const Value* matrix, int count, int columns, int left, float* out,
                           float* parts, unsigned* arrivals, int set, int slice, int slices) {
  constexpr int LANES = 8, TOGETHER = BLOCK / LANES;
  const int column = left + threadIdx.x % LANES, part = threadIdx.x / LANES;
  float sum[SUMS] = {};  // Only the first is used, but all sets must be of one size.
  if (column < columns)
#pragma unroll 8
    for (int row = slice * TOGETHER + part; row < count; row += slices * TOGETHER)
      sum[0] += to_float(matrix[row * columns + column]);
  sum[0] = combine_threads<false>(sum[0], part, TOGETHER, LANES);
  if (combine_blocks<BLOCK, 0>(sum, parts, arrivals, set, slice, slices) && !part && column < columns)
    out[column] = sum[0];
}

// A job is (first row, rows, first step, steps). B(k, n) is matrix[steps[k].w + n * column_stride]
// when TRANSPOSED, and otherwise row k of a matrix with `columns` columns, whose rows are whole
// aligned vectors if `whole_rows`. Along x, each slice of each job has `down` blocks.
extern "C" __global__ void __launch_bounds__(BLOCK, 4) product(
    const int4* jobs, const int4* rows, const int4* steps, const Value* image, const Value* matrix,
    AnyFloats out, float* parts, unsigned* arrivals, int down, int slices, int lines, int row_mask,
    int height, int width, int columns, int column_stride, int whole_rows, const float* bias, AnyFloats addend,
    AnyFloats gates, int curve, float slope, int gate_curve, float gate_slope, const Value* summed,
    float* column_sums, int summed_rows, int summed_columns) {
  __shared__ __align__(16) Value a_tiles[STAGES * A_SIZE];
  __shared__ __align__(16) Value b_tiles[STAGES * B_SIZE];
  __shared__ int4 own_rows[ROWS];

  const int4 nowhere = {0, OUTSIDE, 0, -1};
  const int number = blockIdx.x / down / slices, slice = blockIdx.x / down % slices;
  int4 job = jobs[number];
  const int thread = threadIdx.x, top = blockIdx.x % down * ROWS, left = blockIdx.y * COLUMNS;
  const int set = (number * down + blockIdx.x % down) * gridDim.y + blockIdx.y;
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

  const Share<A_ALONG_K, VECTOR> from_a(thread);
  auto step_at = [&](int k) { return k < job.w ? steps[job.z + k] : nowhere; };
  int4 step = step_at(from_a.k);

  auto fetch = [&](int tile) {
    const TileA a = {a_tiles + tile % STAGES * A_SIZE};
    const TileB b = {b_tiles + tile % STAGES * B_SIZE};
    const int depth = job.w - tile * DEPTH;
    if (depth > 0) {
#pragma unroll
      for (int i = 0; i < ROWS / from_a.stride; ++i) {
        const int m = from_a.first + i * from_a.stride;
        const int4 row = own_rows[m];
        const int line = row.y + step.y;
        const bool valid = unsigned(line) < unsigned(lines) && (line & row_mask) < height &&
                           unsigned(row.z + step.z) < unsigned(width);
        copy_async<VECTOR>(&a(m, from_a.k), image + (valid ? row.x + step.x : 0), valid);
      }
      if constexpr (B_ALONG_K) {  // The thread has the same step of both.
        fetch_b<VECTOR>(b, matrix, step.w + left * column_stride, 0, column_stride, depth, columns - left);
      } else {
        const int start = (job.z + tile * DEPTH) * columns + left;
        if (whole_rows) fetch_b<WIDE>(b, matrix, start, columns, 1, depth, columns - left);
        else fetch_b<1>(b, matrix, start, columns, 1, depth, columns - left);
      }
      step = step_at((tile + 1) * DEPTH + from_a.k);  // A tile ahead, to hide its latency.
    }
    commit_copies();
  };

  const int m = thread / 32 / WARPS_ACROSS * DOWN * 16, n = thread / 32 % WARPS_ACROSS * ACROSS * 8;
  float sums[SUMS] = {};
#pragma unroll 1
  for (int tile = 0; tile < STAGES - 1; ++tile) fetch(tile);
  for (int tile = 0; tile * DEPTH < job.w; ++tile) {
    await_copies<STAGES - 2>();
    __syncthreads();  // This tile has arrived, and every warp has finished with the last.
    fetch(tile + STAGES - 1);
    multiply<DOWN, ACROSS, DEPTH>(sums, TileA{a_tiles + tile % STAGES * A_SIZE},
                                  TileB{b_tiles + tile % STAGES * B_SIZE}, m, n);
  }
  if (!combine_blocks<BLOCK, 0>(sums, parts, arrivals, set, slice, slices)) return;

  // The results pass through shared memory, so that a warp finishes and stores whole rows.
  constexpr int AT_ONCE = BLOCK / COLUMNS, BATCH = 4;
  static_assert(ROWS * PITCH * sizeof(float) <= sizeof a_tiles);
  float* results = reinterpret_cast<float*>(a_tiles);
  const int g = thread % 32 / 4, t = thread % 4;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < DOWN; ++i)
#pragma unroll
    for (int j = 0; j < ACROSS; ++j)
#pragma unroll
      for (int e = 0; e < 4; ++e)
        results[(m + g + 16 * i + e / 2 * 8) * PITCH + n + 2 * t + 8 * j + e % 2] = sums[4 * (i * ACROSS + j) + e];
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
      if (places[i] >= 0) out.set(places[i] + column, value);
    }
  }
}
