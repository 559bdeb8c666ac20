// Operations on the rows of stacked matrices: products, and rows that are chosen by index.
#include "common.cuh"

// A block computes a square of results, from squares of both factors in shared memory.
extern "C" __global__ void matmul(const float* a, const float* b, float* out, int height, int depth,
                                  int width) {
  constexpr int SIDE = 16;
  __shared__ float left[SIDE][SIDE], right[SIDE][SIDE];
  const int across = (width + SIDE - 1) / SIDE, down = (height + SIDE - 1) / SIDE;
  const int i = threadIdx.x / SIDE, j = threadIdx.x % SIDE, matrix = blockIdx.x / across / down;
  const int row = blockIdx.x / across % down * SIDE + i, column = blockIdx.x % across * SIDE + j;
  float sum = 0.f;
  for (int k = 0; k < depth; k += SIDE) {
    left[i][j] = row < height && k + j < depth ? a[(matrix * height + row) * depth + k + j] : 0.f;
    right[i][j] = k + i < depth && column < width ? b[(matrix * depth + k + i) * width + column] : 0.f;
    __syncthreads();
    for (int step = 0; step < SIDE; ++step) sum = fmaf(left[i][step], right[step][j], sum);
    __syncthreads();
  }
  if (row < height && column < width) out[(matrix * height + row) * width + column] = sum;
}

extern "C" __global__ void gather(const float* x, const float* indices, const float* weights, float* out,
                                  int count, int rows, int inner, int taken, int taps) {
  FOR_EACH(index, count) {
    const int line = int(index) / inner, first = line % taken * taps;
    const float* from = x + line / taken * rows * inner + int(index) % inner;
    float sum = 0.f;
    for (int k = first; k < first + taps; ++k)
      sum += is_row(indices[k], rows) ? (weights ? weights[k] : 1.f) * from[int(indices[k]) * inner] : logf(-1.f);
    out[index] = sum;
  }
}

// A thread owns one column of `span` rows, and goes through all the indices in order.
extern "C" __global__ void scatter(const float* x, const float* indices, const float* weights, float* out,
                                   int count, int rows, int inner, int taken, int taps, int span) {
  const int spans = (rows + span - 1) / span;
  FOR_EACH(index, count) {
    const int line = int(index) / inner, outer = line / spans, first = line % spans * span;
    const int last = first + span < rows ? first + span : rows;
    const float* from = x + outer * taken * inner + int(index) % inner;
    float* to = out + outer * rows * inner + int(index) % inner;
    for (int row = first; row < last; ++row) to[row * inner] = 0.f;
    for (int k = 0; k < taken * taps; ++k)
      if (indices[k] >= first && is_row(indices[k], last))
        to[int(indices[k]) * inner] += (weights ? weights[k] : 1.f) * from[k / taps * inner];
  }
}
