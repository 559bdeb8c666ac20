// Weighted sums of rows that are chosen by index, and their gradient.
NB_INLINE void add_scaled(float* to, const float* from, float weight, Index count, bool first) {
  for (Index i = 0; i < count; i += LANES) {
    const int lanes = int(std::min<Index>(LANES, count - i));
    const Vec sum = first ? Vec{} : load_some(to + i, lanes);
    store_some(to + i, multiply_add(load_some(from + i, lanes), splat(weight), sum), lanes);
  }
}

void build_gather(Program& program, Arguments a) {
  const Index outer = a.integer(), rows = a.integer(), inner = a.integer(), count = a.integer(), taps = a.integer();
  const bool transposed = a.integer();
  const Span x = a.span(), indices = a.span(), weights = a.span(), out = a.span();
  const Index chunk = ceil_div(8192, transposed ? count * inner : inner), units = transposed ? outer : outer * count;
  program.add(ceil_div(units, chunk), {x, indices, weights}, {out}, [=](Index task, float*) {
    auto weight = [&](Index k) { return weights.data ? weights.data[k] : 1.f; };
    for (Index unit = task * chunk; unit < std::min(units, (task + 1) * chunk); ++unit)
      if (transposed) {
        float* to = out.data + unit * rows * inner;
        zero_floats(to, rows * inner);
        for (Index i = 0; i < count; ++i)
          for (Index k = i * taps; k < (i + 1) * taps; ++k)
            if (is_row(indices.data[k], int(rows)))
              add_scaled(to + Index(indices.data[k]) * inner, x.data + (unit * count + i) * inner, weight(k), inner, false);
      } else {
        const float* from = x.data + unit / count * rows * inner;
        for (Index first = unit % count * taps, k = first; k < first + taps; ++k) {
          const bool valid = is_row(indices.data[k], int(rows));
          add_scaled(out.data + unit * inner, from + (valid ? Index(indices.data[k]) : 0) * inner,
                     valid ? weight(k) : NAN, inner, k == first);
        }
      }
  });
}
