// Grouped convolutions and max pooling. A thread computes one result, and neighbouring threads
// take neighbouring channels, so that their reads coalesce and the taps' re-reads hit the cache.
//
// Set for each variant: BF16.
#include "reduce.cuh"

// A sample's planes, rows, columns and channels. A kernel's taps are counted in the same way.
struct alignas(16) Shape {
  int z, y, x, c;
};

struct alignas(16) Window {
  int kernel, stride, padding, dilation;
};

struct Geometry {
  Shape image, features;
  Window z, y, x;
};

struct Place {
  int n, z, y, x, c;
};

NB_INLINE Place place_of(int i, Shape shape) {
  const int pixel = i / shape.c, row = pixel / shape.x, plane = row / shape.y;
  return {plane / shape.z, plane % shape.z, row % shape.y, pixel % shape.x, i % shape.c};
}

NB_INLINE int at(Shape shape, Place p) { return (((p.n * shape.z + p.z) * shape.y + p.y) * shape.x + p.x) * shape.c + p.c; }

// Along one axis, the image's index that a tap meets for a feature's or, in `reverse`, the feature's
// for which it meets the image's. It is -1 if that is not one of `size`.
NB_INLINE int met(Window window, int index, int tap, int size, bool reverse = false) {
  const int shift = tap * window.dilation - window.padding;
  if (reverse && (index < shift || (index - shift) % window.stride)) return -1;
  const int other = reverse ? (index - shift) / window.stride : index * window.stride + shift;
  return other >= 0 && other < size ? other : -1;
}

// Calls `visit` with each tap's number and the place that it `met`, whose channel is that of `p`.
template <class Visit>
NB_INLINE void for_each_tap(const Geometry& g, Place p, bool reverse, Visit visit) {
  const Shape other = reverse ? g.features : g.image;
  for (int i = 0; i < g.z.kernel; ++i) {
    const int z = met(g.z, p.z, i, other.z, reverse);
    for (int j = 0; z >= 0 && j < g.y.kernel; ++j) {
      const int y = met(g.y, p.y, j, other.y, reverse);
      for (int k = 0; y >= 0 && k < g.x.kernel; ++k) {
        const int x = met(g.x, p.x, k, other.x, reverse);
        if (x >= 0) visit((i * g.y.kernel + j) * g.x.kernel + k, Place{p.n, z, y, x, p.c});
      }
    }
  }
}

extern "C" __global__ void grouped(const Geometry* geometry, const Value* x, const Value* weight,
                                   const float* bias, AnyFloats gates, AnyFloats out, int count,
                                   int groups, int transposed, int curve, float slope,
                                   int gate_curve, float gate_slope) {
  const Geometry g = *geometry;
  const Shape from = transposed ? g.features : g.image, to = transposed ? g.image : g.features;
  const int depth = from.c / groups, each = to.c / groups, rows = g.image.c / groups;
  FOR_EACH(index, count) {
    const Place p = place_of(int(index), to);
    const int first = p.c / each * depth, step = transposed ? 1 : g.features.c;
    const Value* own = weight + (transposed ? p.c % each * g.features.c + first : p.c);
    float sum = bias ? bias[p.c] : 0.f;
    for_each_tap(g, {p.n, p.z, p.y, p.x, first}, transposed, [&](int tap, Place other) {
      const Value *values = x + at(from, other), *weights = own + tap * rows * g.features.c;
      for (int k = 0; k < depth; ++k) sum = fmaf(to_float(values[k]), to_float(weights[k * step]), sum);
    });
    sum = activate(curve, slope, sum);
    out.set(int(index), gates ? gate(gate_curve, gate_slope, sum, gates[int(index)]) : sum);
  }
}

// A thread adds up one of the `size` weights' gradients over a slice of `length` of the `pixels`.
extern "C" __global__ void grouped_gradient(const Geometry* geometry, const Value* image,
                                            const Value* features, float* out, float* parts,
                                            unsigned* arrivals, int size, int pixels, int length, int groups) {
  const Geometry g = *geometry;
  const int rows = g.image.c / groups, index = blockIdx.x * THREADS + threadIdx.x;
  float sum[1] = {};
  if (index < size) {
    const Place tap = place_of(index / g.features.c, {g.z.kernel, g.y.kernel, g.x.kernel, rows});
    const int feature = index % g.features.c, first = blockIdx.y * length;
    const int channel = feature / (g.features.c / groups) * rows + tap.c;
    for (int pixel = first; pixel < first + length && pixel < pixels; ++pixel) {
      const Place p = place_of(pixel * g.features.c, g.features);
      const Place q = {p.n, met(g.z, p.z, tap.z, g.image.z), met(g.y, p.y, tap.y, g.image.y),
                       met(g.x, p.x, tap.x, g.image.x), channel};
      if (q.z >= 0 && q.y >= 0 && q.x >= 0)
        sum[0] = fmaf(to_float(image[at(g.image, q)]), to_float(features[pixel * g.features.c + feature]), sum[0]);
    }
  }
  if (combine_blocks<THREADS, 0>(sum, parts, arrivals, blockIdx.x, blockIdx.y, gridDim.y) && index < size)
    out[index] = sum[0];
}

// Pooling is mostly the arithmetic of indices, so a thread takes COUNT channels from `p.c` on.
// For each, this finds the first largest value in a window, or a NaN, and its vector's place in `x`.
template <int COUNT>
NB_INLINE void find_largest(const Geometry& g, const Value* x, Place p, float (&best)[COUNT], int (&places)[COUNT]) {
#pragma unroll
  for (int e = 0; e < COUNT; ++e) best[e] = 0.f, places[e] = -1;
  for_each_tap(g, p, false, [&](int, Place pixel) {
    const int place = at(g.image, pixel);
    float values[COUNT];
    load_vector(values, x + place);
#pragma unroll
    for (int e = 0; e < COUNT; ++e)
      if (places[e] < 0 || values[e] > best[e] || values[e] != values[e]) best[e] = values[e], places[e] = place;
  });
}

template <int COUNT>
NB_INLINE void pool(const Geometry& g, const Value* x, Value* out, int index) {
  float best[COUNT];
  int places[COUNT];
  find_largest(g, x, place_of(index, g.features), best, places);
  store_vector(out + index, best);
}

template <int COUNT>
NB_INLINE void pool_gradient(const Geometry& g, const Value* x, const Value* dy, Value* out, int index) {
  float sums[COUNT] = {};
  for_each_tap(g, place_of(index, g.image), true, [&](int, Place feature) {
    float best[COUNT], terms[COUNT];
    int places[COUNT];
    find_largest(g, x, feature, best, places);
    load_vector(terms, dy + at(g.features, feature));
#pragma unroll
    for (int e = 0; e < COUNT; ++e)
      if (places[e] == index && best[e] == best[e]) sums[e] += terms[e];
  });
  store_vector(out + index, sums);
}

// In these two, `count` is that of the results or, with `in_vectors`, of their vectors.
extern "C" __global__ void max_pool(const Geometry* geometry, const Value* x, Value* out, int count, int in_vectors) {
  const Geometry g = *geometry;
  FOR_EACH(i, count) in_vectors ? pool<WIDE>(g, x, out, int(i) * WIDE) : pool<1>(g, x, out, int(i));
}

extern "C" __global__ void max_pool_gradient(const Geometry* geometry, const Value* x, const Value* dy, Value* out,
                                             int count, int in_vectors) {
  const Geometry g = *geometry;
  FOR_EACH(i, count)
    in_vectors ? pool_gradient<WIDE>(g, x, dy, out, int(i) * WIDE) : pool_gradient<1>(g, x, dy, out, int(i));
}
