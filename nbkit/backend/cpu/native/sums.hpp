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
  for (Index i = 0; i < count; ++i) gradient[i] = scale * distance_slope(DISTANCE, x[i], target[i]);
  return sum_of(count, [=](Index i) { return distance_term(DISTANCE, x[i], target[i]); });
}

void build_loss(Program& program, Arguments a) {
  Span x = a.span(), target = a.span(), out = a.span(), gradient = a.span();
  Span parts = program.allocate(ceil_div(x.size, CHUNK));
  with_constant<BINARY>(a.integer(), [&](auto distance) {
    add_chunks(program, x.size, {x, target}, {gradient, parts}, [=](Index at, Index count) {
      parts.data[at / CHUNK] = loss_of<decltype(distance)::value>(
          gradient.data + at, x.data + at, target.data + at, float(1.0 / x.size), count);
    });
  });
  add_total(program, parts, out, 1.0 / x.size);
}

void build_softmax_loss(Program& program, Arguments a) {
  Span x = a.span(), target = a.span(), out = a.span(), gradient = a.span();
  const Index classes = a.integer(), pixels = x.size / classes, each = target.size / pixels;
  const Index chunk = ceil_div(CHUNK / 4, classes);
  Span parts = program.allocate(ceil_div(pixels, chunk));
  program.add(parts.size, {x, target}, {gradient, parts}, [=](Index task, float*) {
    double sum = 0;
    for (Index p = task * chunk; p < std::min(pixels, (task + 1) * chunk); ++p)
      sum += softmax_term(x.data + p * classes, target.data + p * each, each != classes, int(classes),
                          float(1.0 / pixels), gradient.data + p * classes);
    parts.data[task] = float(sum);
  });
  add_total(program, parts, out, 1.0 / pixels);
}
