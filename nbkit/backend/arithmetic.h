// Arithmetic on single elements, shared by the CPU and the CUDA kernels.
//
// The includer defines NB_INLINE (function qualifiers) and exponential(float). The CPU kernels
// include this once for each instruction set, so it has no include guard and includes nothing.
// Enumerations and Settings mirror ops.py.

enum Curve { LEAKY, TANH, SIGMOID };
enum Distance { SQUARED, ABSOLUTE };
enum Rule { MOMENTUM, SGD, ADAM, RMSPROP, ADAGRAD };

struct Settings {
  float active, rate, momentum, nesterov, wdecay, l1, clip_norm, clip_value, clip_param;
  float square_share, eps, mean_correction, root_correction, shrink;
};

NB_INLINE float sign(float x) { return (x > 0.f ? 1.f : 0.f) - (x < 0.f ? 1.f : 0.f); }

// Keeps NaN, unlike fminf and fmaxf.
NB_INLINE float clip(float x, float limit) {
  x = x > limit ? limit : x;
  return x < -limit ? -limit : x;
}

NB_INLINE bool is_finite(float x) { return fabsf(x) <= 3.402823466e38f; }

NB_INLINE float activate(int curve, float slope, float x) {
  if (curve == SIGMOID) return 1.f / (1.f + exponential(-x));
  if (curve == TANH) {
    // Near zero the closed form cancels, and the series is exact to float precision.
    float q = x * x;
    float series = x + x * q * (-1.f / 3 + q * (2.f / 15 + q * (-17.f / 315 + q * (62.f / 2835))));
    float closed = 1.f - 2.f / (1.f + exponential(2.f * x));
    return q < 0.09f ? series : closed;
  }
  return x > 0.f ? x : slope * x;
}

// x times the curve's derivative at the point where it gave y.
NB_INLINE float gate(int curve, float slope, float x, float y) {
  if (curve == SIGMOID) return x * y * (1.f - y);
  if (curve == TANH) return x * (1.f - y * y);
  return y > 0.f ? x : slope * x;
}

NB_INLINE float distance_term(int distance, float error) {
  return distance == SQUARED ? error * error : fabsf(error);
}

NB_INLINE float distance_slope(int distance, float error) {
  return distance == SQUARED ? 2.f * error : sign(error);
}

NB_INLINE float norm_scale(float squared_norm, float clip_norm) {
  float norm = sqrtf(squared_norm);
  return norm > clip_norm ? clip_norm / norm : 1.f;
}

// Returns the new weight. `first` and `second` point at this weight's state; only ADAM and
// RMSPROP touch `second`.
NB_INLINE float update(int rule, const Settings& s, float scale, float w, float g, float* first,
                       float* second) {
  g = scale * clip(g, s.clip_value) + s.wdecay * w + s.l1 * sign(w);
  w *= s.shrink;
  float a = *first;
  if (rule == MOMENTUM) {
    a = s.momentum * a - s.rate * g;
    w += s.nesterov != 0.f ? s.momentum * a - s.rate * g : a;
  } else if (rule == SGD) {
    a = s.momentum * a + g;
    w -= s.rate * (s.nesterov != 0.f ? s.momentum * a + g : a);
  } else if (rule == ADAGRAD) {
    a += g * g;
    w -= s.rate * g / (sqrtf(a) + s.eps);
  } else {
    float square = *second + s.square_share * (g * g - *second);
    *second = square;
    if (rule == ADAM) {
      a += (1.f - s.momentum) * (g - a);
      w -= s.rate * s.mean_correction * a / (sqrtf(square) * s.root_correction + s.eps);
    } else {
      a = s.momentum * a + g / (sqrtf(square) + s.eps);
      w -= s.rate * a;
    }
  }
  *first = a;
  return clip(w, s.clip_param);
}
