// Operations that treat each element alone.
#include "common.cuh"

extern "C" __global__ void activate_all(const float* x, float* out, int count, int curve,
                                        float slope) {
  FOR_EACH(i, count) out[i] = activate(curve, slope, x[i]);
}

extern "C" __global__ void gate_all(const float* x, const float* gates, float* out, int count,
                                    int curve, float slope) {
  FOR_EACH(i, count) out[i] = gate(curve, slope, x[i], gates[i]);
}

extern "C" __global__ void zero_all(float* out, int count) { FOR_EACH(i, count) out[i] = 0.f; }

// Each axis is (size, stride in x, stride in out, unused), innermost first.
extern "C" __global__ void copy_block(const int4* axes, const float* x, float* out, int count,
                                      int rank, int source, int target, int add) {
  FOR_EACH(i, count) {
    int rest = int(i), from = source, to = target;
    for (int a = 0; a < rank; ++a) {
      const int4 axis = axes[a];
      const int index = rest % axis.x;
      rest /= axis.x;
      from += index * axis.y;
      to += index * axis.z;
    }
    out[to] = add ? out[to] + x[from] : x[from];
  }
}

extern "C" __global__ void mix_all(const float* x, const float* y, float* out, const float* halted,
                                   int count, float a, float b, float c) {
  if (halted && *halted != 0.f) return;
  FOR_EACH(i, count) out[i] = a * x[i] + b * y[i] + c;
}

extern "C" __global__ void drop_all(const float* x, const float* key, float* out, int count, int salt,
                                    int threshold, int origin, float gain) {
  const unsigned first = unsigned(key[0]), second = unsigned(key[1]);
  FOR_EACH(i, count) {
    out[i] = is_kept(unsigned(origin + i), first, second, salt, threshold) ? x[i] * gain : 0.f;
  }
}

extern "C" __global__ void normalize_all(const float* x, const float* mean, const float* variance,
                                         const float* weight, const float* bias, float* out,
                                         int count, int channels, float eps) {
  FOR_EACH(i, count) {
    const int c = int(i) % channels;
    out[i] = (x[i] - mean[c]) * (weight[c] / sqrtf(variance[c] + eps)) + bias[c];
  }
}

extern "C" __global__ void normalize_gradient_all(
    const float* x, const float* dy, const float* mean, const float* variance, const float* weight,
    const float* dy_sum, const float* dy_product, float* out, float* weight_gradient, int count,
    int channels, float eps) {
  const float share = 1.f / float(count / channels);
  FOR_EACH(i, count) {
    const int c = int(i) % channels;
    const float inverse = 1.f / sqrtf(variance[c] + eps);
    const float along = (x[i] - mean[c]) * inverse * inverse * dy_product[c];
    out[i] = weight[c] * inverse * (dy[i] - (dy_sum[c] + along) * share);
    if (i < channels) weight_gradient[c] = dy_product[c] * inverse;
  }
}

extern "C" __global__ void guard(const float* x, float* halted, int count) {
  if (threadIdx.x == 0)
    for (int i = 0; i < count; ++i)
      if (!is_finite(x[i])) *halted = 1.f;
}

// `last_row` is where the state's last row starts.
extern "C" __global__ void update_all(float* value, const float* grad, float* state,
                                      const float* settings, const float* squared_norm,
                                      const float* halted, int count, int last_row, int rule) {
  const Settings s = *reinterpret_cast<const Settings*>(settings);
  if (*halted != 0.f || s.active == 0.f) return;
  const float scale = norm_scale(*squared_norm, s.clip_norm);
  FOR_EACH(i, count)
    value[i] = update(rule, s, scale, value[i], grad[i], state + i, state + last_row + i);
}
