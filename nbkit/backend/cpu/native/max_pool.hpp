// Max pooling and its gradient, with the channels in SIMD lanes.
struct Pooling {
  Images in, out;
  Window window;

  static Pooling read(Arguments& a) {
    Pooling p{Images::read(a), Images::read(a), Window::read(a)};
    split_depth(p.in, p.out, p.window.deep);
    return p;
  }

  // Calls body(place in the input) for each pixel under an output pixel's window, in memory order.
  template <class Body>
  inline __attribute__((always_inline)) void each(Index n, Index plane, Index row, Index column, Body body) const {
    const Index front = plane * window.deep.stride - window.deep.padding;
    const Index top = row * window.down.stride - window.down.padding;
    const Index left = column * window.across.stride - window.across.padding;
    for (Index z = std::max<Index>(front, 0); z < std::min(front + window.deep.kernel, in.depth); ++z)
      for (Index y = std::max<Index>(top, 0); y < std::min(top + window.down.kernel, in.height); ++y)
        for (Index x = std::max<Index>(left, 0); x < std::min(left + window.across.kernel, in.width); ++x)
          body(in.at(n, z, y, x));
  }
};

void build_max_pool(Program& program, Arguments a) {
  const Pooling p = Pooling::read(a);
  const Span x = a.span(), out = a.span();
  const Index rows = p.out.count * p.out.depth * p.out.height, chunk = ceil_div(4096, p.out.width * p.out.channels);
  program.add(ceil_div(rows, chunk), {x}, {out}, [=](Index task, float*) {
    for (Index row = task * chunk; row < std::min(rows, (task + 1) * chunk); ++row) {
      const Index plane = row / p.out.height, n = plane / p.out.depth;
      for (Index column = 0; column < p.out.width; ++column)
        for (Index c = 0; c < p.out.channels; c += LANES) {
          const int lanes = int(std::min<Index>(LANES, p.out.channels - c));
          Vec most = splat(-INFINITY);
          p.each(n, plane % p.out.depth, row % p.out.height, column, [&](Index at) {
            const Vec value = load_some(x, at + c, lanes);
            most = (most > value) | (most != most) ? most : value;
          });
          store_some(out, p.out.at(0, 0, row, column) + c, most, lanes);
        }
    }
  });
}

// Windows may overlap, so a task has whole images, and some of their channels.
void build_max_pool_gradient(Program& program, Arguments a) {
  constexpr Index CHANNELS = 64;
  const Pooling p = Pooling::read(a);
  const Span x = a.span(), y = a.span(), dy = a.span(), out = a.span();
  const Index cuts = ceil_div(p.in.channels, CHANNELS);
  auto overlap = [](Sliding s) { return s.kernel > s.stride; };
  const bool overlaps = overlap(p.window.deep) || overlap(p.window.down) || overlap(p.window.across);
  const Span sums = out.is_bfloat16 && overlaps ? program.temporary(out.size) : out;  // To round each only once.
  program.add(p.in.count * cuts, {x, y, dy}, {sums, out}, [=](Index task, float*) {
    const Index n = task / cuts, first = task % cuts * CHANNELS, last = std::min(first + CHANNELS, p.in.channels);
    for (Index pixel = 0; pixel < p.in.pixels(); ++pixel)
      with_type(sums, [&](auto* data) { zero_floats(data + p.in.at(n, 0, 0, pixel) + first, last - first); });
    for (Index row = 0; row < p.out.depth * p.out.height; ++row) {
      const Index plane = row / p.out.height, down = row % p.out.height;
      for (Index column = 0; column < p.out.width; ++column)
        for (Index c = first; c < last; c += LANES) {
          const int lanes = int(std::min<Index>(LANES, last - c));
          const Vec most = load_some(y, p.out.at(n, 0, row, column) + c, lanes);
          Vec left = load_some(dy, p.out.at(n, 0, row, column) + c, lanes);
          p.each(n, plane, down, column, [&](Index at) {
            const Vec value = load_some(x, at + c, lanes), sum = load_some(sums, at + c, lanes);
            store_some(sums, at + c, value == most ? sum + left : sum, lanes);
            left = value == most ? Vec{} : left;
          });
        }
    }
    for (Index pixel = 0; sums.data != out.data && pixel < p.in.pixels(); ++pixel) {
      const Index at = p.in.at(n, 0, 0, pixel) + first;
      with_type(out, [&](auto* data) { copy_floats(data + at, sums.data + at, last - first); });
    }
  });
}
