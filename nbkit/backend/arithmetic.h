// Arithmetic on single elements, shared by the CPU and the CUDA kernels.
//
// The includer defines NB_INLINE (function qualifiers) and exponential(float). The CPU kernels
// include this once for each instruction set, so it has no include guard and includes nothing.
// Enumerations and Settings mirror ops.py.

enum Curve { LEAKY, TANH, SIGMOID };
enum Distance { SQUARED, ABSOLUTE, CHARBONNIER, BINARY };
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

NB_INLINE float distance_term(int distance, float x, float target) {
  const float error = x - target;
  if (distance == SQUARED) return error * error;
  if (distance == ABSOLUTE) return fabsf(error);
  if (distance == CHARBONNIER) return sqrtf(error * error + 1e-6f);
  return (x > 0.f ? x : 0.f) - x * target + log1pf(exponential(-fabsf(x)));
}

NB_INLINE float distance_slope(int distance, float x, float target) {
  const float error = x - target;
  if (distance == SQUARED) return 2.f * error;
  if (distance == ABSOLUTE) return sign(error);
  if (distance == CHARBONNIER) return error / sqrtf(error * error + 1e-6f);
  return activate(SIGMOID, 0.f, x) - target;
}

// One pixel's cross-entropy. `target` is its class number if `numbered`, or else a probability for
// each class. Writes `scale` times the gradient.
NB_INLINE float softmax_term(const float* x, const float* target, bool numbered, int classes,
                             float scale, float* gradient) {
  float top = x[0], total = 0.f, mass = 0.f, term = 0.f;
  for (int c = 1; c < classes; ++c) top = x[c] > top ? x[c] : top;
  for (int c = 0; c < classes; ++c) {
    total += gradient[c] = exponential(x[c] - top);
    mass += numbered ? float(*target == float(c)) : target[c];
  }
  const float log_total = logf(total);
  for (int c = 0; c < classes; ++c) {
    const float wanted = numbered ? float(*target == float(c)) : target[c];
    term += wanted * (log_total - (x[c] - top));
    gradient[c] = scale * (gradient[c] / total * mass - wanted);
  }
  return term;
}

NB_INLINE unsigned scramble(unsigned bits) {
  bits = (bits ^ (bits >> 16)) * 0x7feb352du;
  bits = (bits ^ (bits >> 15)) * 0x846ca68bu;
  return bits ^ (bits >> 16);
}

NB_INLINE bool is_kept(unsigned place, unsigned first, unsigned second, unsigned salt, int threshold) {
  return int(scramble(scramble(scramble(place ^ first) + salt) ^ second) >> 8) >= threshold;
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
