// Reductions. Each is cut into parts by its shape, and the parts are added in order, in double.

// The sum of term(i) for i in [0, count), kept in independent lanes so that it vectorises.
template <class Term>
NB_INLINE float sum_of(Index count, Term term) {
  constexpr int WIDTH = 4 * LANES;
  float lanes[WIDTH] = {};
  Index i = 0;
  for (; i + WIDTH <= count; i += WIDTH)
#pragma GCC unroll 1
    for (int lane = 0; lane < WIDTH; ++lane) lanes[lane] += term(i + lane);
  double sum = 0;
  for (; i < count; ++i) sum += term(i);
  for (float lane : lanes) sum += lane;
  return float(sum);
}

// out[i] = scale * the sum of every out.size-th part, from the i-th on.
void add_total(Program& program, Span parts, Span out, double scale) {
  program.add(1, {parts}, {out}, [=](Index, float*) {
    for (Index i = 0; i < out.size; ++i) {
      double sum = 0;
      for (Index at = i; at < parts.size; at += out.size) sum += parts.data[at];
      out.data[i] = float(scale * sum);
    }
  });
}

void build_squared_norm(Program& program, Arguments a) {
  Span x = a.span(), out = a.span(), parts = program.allocate(ceil_div(x.size, CHUNK));
  add_chunks(program, x.size, {x}, {parts}, [=](Index first, Index count) {
    const float* values = x.data + first;
    parts.data[first / CHUNK] = sum_of(count, [=](Index i) { return values[i] * values[i]; });
  });
  add_total(program, parts, out, 1);
}

template <int DISTANCE>
float loss_of(float* __restrict gradient, const float* x, const float* target, float scale,
              Index count) {
  for (Index i = 0; i < count; ++i) gradient[i] = scale * distance_slope(DISTANCE, x[i] - target[i]);
  return sum_of(count, [=](Index i) { return distance_term(DISTANCE, x[i] - target[i]); });
}

void build_loss(Program& program, Arguments a) {
  Span x = a.span(), target = a.span(), out = a.span(), gradient = a.span();
  Span parts = program.allocate(ceil_div(x.size, CHUNK));
  with_constant<ABSOLUTE>(a.integer(), [&](auto distance) {
    add_chunks(program, x.size, {x, target}, {gradient, parts}, [=](Index at, Index count) {
      parts.data[at / CHUNK] = loss_of<decltype(distance)::value>(
          gradient.data + at, x.data + at, target.data + at, float(1.0 / x.size), count);
    });
  });
  add_total(program, parts, out, 1.0 / x.size);
}

void build_channel_sum(Program& program, Arguments a) {
  Span x = a.span(), out = a.span();
  // Pixels are summed a stretch at a time: as many as fill whole registers, at any channel count.
  const Index channels = out.size;
  Index stretch = channels;
  while (stretch % LANES || stretch < 4 * LANES) stretch *= 2;
  const Index chunk = stretch * std::max(ceil_div(2 * CHUNK, stretch), ceil_div(x.size, 64 * stretch));
  const Index tasks = ceil_div(x.size, chunk);
  Span parts = program.allocate(tasks * channels);
  program.need_scratch(stretch);
  program.add(tasks, {x}, {parts}, [=](Index task, float* sums) {
    const float* from = x.data + task * chunk;
    Index left = std::min(chunk, x.size - task * chunk);
    zero_floats(sums, stretch);
    for (; left >= stretch; left -= stretch, from += stretch)
      for (Index i = 0; i < stretch; i += LANES) store(sums + i, load(sums + i) + load(from + i));
    for (Index i = 0; i < left; ++i) sums[i] += from[i];
    for (Index i = channels; i < stretch; i += channels)
      for (Index c = 0; c < channels; ++c) sums[c] += sums[i + c];
    copy_floats(parts.data + task * channels, sums, channels);
  });
  add_total(program, parts, out, 1);
}
