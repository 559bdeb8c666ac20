// The end of a step: the check that it was finite, and the optimizers.
#include "common.cuh"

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
