// Operations that treat each element alone. The compiler vectorises their loops.

constexpr Index CHUNK = 8192;

// Runs body(first, count) over [0, size), in chunks that depend on the size alone.
template <class Body>
void add_chunks(Program& program, Index size, std::vector<Span> reads, std::vector<Span> writes,
                Body body) {
  program.add(ceil_div(size, CHUNK), reads, writes, [=](Index task, float*) {
    body(task * CHUNK, std::min(CHUNK, size - task * CHUNK));
  });
}

// Calls body with `value` as a compile-time constant, so that no branch on it is left in a loop.
template <int LAST, class Body>
void with_constant(Index value, Body body) {
  if (value == LAST) return body(std::integral_constant<int, LAST>());
  if constexpr (LAST > 0) return with_constant<LAST - 1>(value, body);
  throw std::invalid_argument("an enumeration is out of range");
}

template <int CURVE>
void activate_all(float* __restrict out, const float* x, float slope, Index count) {
  for (Index i = 0; i < count; ++i) out[i] = activate(CURVE, slope, x[i]);
}

void build_activate(Program& program, Arguments a) {
  Span x = a.span(), out = a.span();
  float slope = a.real();
  with_constant<SIGMOID>(a.integer(), [&](auto curve) {
    add_chunks(program, x.size, {x}, {out}, [=](Index first, Index count) {
      activate_all<decltype(curve)::value>(out.data + first, x.data + first, slope, count);
    });
  });
}

template <int CURVE>
void gate_all(float* __restrict out, const float* x, const float* y, float slope, Index count) {
  for (Index i = 0; i < count; ++i) out[i] = gate(CURVE, slope, x[i], y[i]);
}

void build_gate(Program& program, Arguments a) {
  Span x = a.span(), y = a.span(), out = a.span();
  float slope = a.real();
  with_constant<SIGMOID>(a.integer(), [&](auto curve) {
    add_chunks(program, x.size, {x, y}, {out}, [=](Index first, Index count) {
      gate_all<decltype(curve)::value>(out.data + first, x.data + first, y.data + first, slope, count);
    });
  });
}

void build_zero(Program& program, Arguments a) {
  Span out = a.span();
  add_chunks(program, out.size, {}, {out},
             [=](Index first, Index count) { zero_floats(out.data + first, count); });
}

void build_mix(Program& program, Arguments arguments) {
  Span x = arguments.span(), y = arguments.span(), out = arguments.span(), halted = arguments.span();
  const float a = arguments.real(), b = arguments.real(), c = arguments.real();
  add_chunks(program, x.size, {x, y, halted}, {out}, [=](Index first, Index count) {
    if (halted.data && *halted.data != 0.f) return;
    for (Index i = first; i < first + count; i += LANES) {
      const int n = int(std::min<Index>(LANES, first + count - i));
      const Vec mixed = a * load(x.data + i, n) + b * load(y.data + i, n) + c;
      n == LANES ? store(out.data + i, mixed) : store(out.data + i, mixed, n);
    }
  });
}

void build_drop(Program& program, Arguments a) {
  Span x = a.span(), key = a.span(), out = a.span();
  const int salt = int(a.integer()), threshold = int(a.integer());
  const Index origin = a.integer();
  const float gain = a.real();
  add_chunks(program, x.size, {x, key}, {out}, [=](Index at, Index count) {
    const unsigned first = unsigned(key.data[0]), second = unsigned(key.data[1]);
    const float *__restrict from = x.data + at, scale = gain;
    float* __restrict to = out.data + at;
    for (int i = 0; i < int(count); ++i) {
      const float scaled = from[i] * scale;
      to[i] = is_kept(unsigned(origin + at) + i, first, second, salt, threshold) ? scaled : 0.f;
    }
  });
}

void build_guard(Program& program, Arguments a) {
  Span x = a.span(), halted = a.span();
  program.add(1, {x}, {halted}, [=](Index, float*) {
    for (Index i = 0; i < x.size; ++i)
      if (!is_finite(x.data[i])) *halted.data = 1.f;
  });
}

template <int RULE>
__attribute__((noinline)) void update_all(const Settings s, float scale, float* __restrict w,
                                          const float* __restrict g, float* __restrict first,
                                          float* __restrict second, Index count) {
  for (Index i = 0; i < count; ++i) w[i] = update(RULE, s, scale, w[i], g[i], first + i, second + i);
}

void build_update(Program& program, Arguments a) {
  Span w = a.span(), g = a.span(), state = a.span(), settings = a.span(), norm = a.span();
  Span halted = a.span();
  with_constant<ADAGRAD>(a.integer(), [&](auto rule) {
    add_chunks(program, w.size, {g, settings, norm, halted}, {w, state}, [=](Index at, Index count) {
      Settings s;
      std::memcpy(&s, settings.data, sizeof s);
      if (*halted.data != 0.f || s.active == 0.f) return;
      float* last_row = state.data + state.size - w.size;
      update_all<decltype(rule)::value>(s, norm_scale(*norm.data, s.clip_norm), w.data + at,
                                        g.data + at, state.data + at, last_row + at, count);
    });
  });
}
