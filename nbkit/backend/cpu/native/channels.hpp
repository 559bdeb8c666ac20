// Operations by channel. They go through the pixels a *stretch* at a time: as many as fill whole
// registers, so that they vectorise at any channel count. Values by channel repeat along it.
struct Stretches {
  Index size, channels, stretch, chunk;

  Stretches(Index size, Index channels) : size(size), channels(channels), stretch(channels) {
    while (stretch % LANES || stretch < 4 * LANES) stretch *= 2;
    chunk = stretch * std::max(ceil_div(2 * CHUNK, stretch), ceil_div(size, 64 * stretch));
  }

  Index tasks() const { return ceil_div(size, chunk); }

  template <class Value>
  void repeat(float* to, Value value) const {
    for (Index c = 0; c < channels; ++c) to[c] = value(c);
    for (Index i = channels; i < stretch; ++i) to[i] = to[i - channels];
  }

  // Calls body(first, count) for each stretch of a task.
  template <class Body>
  void each(Index task, Body body) const {
    const Index end = std::min(size, (task + 1) * chunk);
    for (Index at = task * chunk; at < end; at += stretch) body(at, std::min(stretch, end - at));
  }
};

NB_INLINE void accumulate(float* __restrict sums, const float* x, const float* centre,
                          const float* other, Index count) {
  if (!centre)
    for (Index i = 0; i < count; ++i) sums[i] += x[i];
  else if (other)
    for (Index i = 0; i < count; ++i) sums[i] += (x[i] - centre[i]) * other[i];
  else
    for (Index i = 0; i < count; ++i) sums[i] += (x[i] - centre[i]) * (x[i] - centre[i]);
}

void build_channel_sum(Program& program, Arguments a) {
  Span x = a.span(), out = a.span(), centre = a.span(), other = a.span();
  const Stretches s(x.size, out.size);
  Span parts = program.allocate(s.tasks() * s.channels);
  program.need_scratch(2 * s.stretch);
  program.add(s.tasks(), {x, centre, other}, {parts}, [=](Index task, float* sums) {
    float* centres = centre.data ? sums + s.stretch : nullptr;
    if (centres) s.repeat(centres, [&](Index c) { return centre.data[c]; });
    zero_floats(sums, s.stretch);
    s.each(task, [&](Index at, Index count) {
      accumulate(sums, x.data + at, centres, other.data ? other.data + at : nullptr, count);
    });
    for (Index i = s.channels; i < s.stretch; i += s.channels)
      for (Index c = 0; c < s.channels; ++c) sums[c] += sums[i + c];
    copy_floats(parts.data + task * s.channels, sums, s.channels);
  });
  add_total(program, parts, out, a.real());
}

// out = (x - terms[0]) * terms[1] + terms[2], plus other * terms[3] if there is another.
NB_INLINE void affine(float* __restrict out, const float* x, const float* other, const float* terms,
                      Index pitch, Index count) {
  const float *centre = terms, *gain = terms + pitch, *offset = gain + pitch, *more = offset + pitch;
  if (other)
    for (Index i = 0; i < count; ++i) out[i] = (x[i] - centre[i]) * gain[i] + offset[i] + other[i] * more[i];
  else
    for (Index i = 0; i < count; ++i) out[i] = (x[i] - centre[i]) * gain[i] + offset[i];
}

void add_affine(Program& program, Stretches s, Span x, Span other, Span terms, Span out) {
  program.add(s.tasks(), {x, other, terms}, {out}, [=](Index task, float*) {
    s.each(task, [&](Index at, Index count) {
      affine(out.data + at, x.data + at, other.data ? other.data + at : nullptr, terms.data, s.stretch, count);
    });
  });
}

void build_normalize(Program& program, Arguments a) {
  Span x = a.span(), mean = a.span(), variance = a.span(), weight = a.span(), bias = a.span();
  const float eps = a.real();
  const Stretches s(x.size, mean.size);
  Span out = a.span(), terms = program.allocate(4 * s.stretch);
  program.add(1, {mean, variance, weight, bias}, {terms}, [=](Index, float*) {
    auto gain = [&](Index c) { return weight.data[c] / sqrtf(variance.data[c] + eps); };
    s.repeat(terms.data, [&](Index c) { return mean.data[c]; });
    s.repeat(terms.data + s.stretch, gain);
    s.repeat(terms.data + 2 * s.stretch, [&](Index c) { return bias.data[c]; });
  });
  add_affine(program, s, x, {}, terms, out);
}

void build_normalize_gradient(Program& program, Arguments a) {
  Span x = a.span(), dy = a.span(), mean = a.span(), variance = a.span(), weight = a.span();
  Span sum = a.span(), product = a.span(), out = a.span(), weight_gradient = a.span();
  const float eps = a.real(), count = float(x.size / mean.size);
  const Stretches s(x.size, mean.size);
  Span terms = program.allocate(4 * s.stretch);
  program.add(1, {mean, variance, weight, sum, product}, {terms, weight_gradient}, [=](Index, float*) {
    auto inverse = [&](Index c) { return 1.f / sqrtf(variance.data[c] + eps); };
    auto gain = [&](Index c) { return weight.data[c] * inverse(c); };
    auto along = [&](Index c) { return -gain(c) * inverse(c) * inverse(c) * product.data[c] / count; };
    s.repeat(terms.data, [&](Index c) { return mean.data[c]; });
    s.repeat(terms.data + s.stretch, along);
    s.repeat(terms.data + 2 * s.stretch, [&](Index c) { return -gain(c) * sum.data[c] / count; });
    s.repeat(terms.data + 3 * s.stretch, gain);
    for (Index c = 0; c < s.channels; ++c) weight_gradient.data[c] = product.data[c] * inverse(c);
  });
  add_affine(program, s, x, dy, terms, out);
}
