// Convolutions by Winograd's method, where there are enough channels to pay for it.
//
// A cell is 4x4 outputs of a pass. Along each axis the pass's taps are cut into parts of up to R,
// each of which is a small convolution at stride 1: a 3x3 kernel is one part, and a 4x4 kernel at
// stride 2 is four. Inputs and kernels are transformed to 25 or 36 points, and each point is an
// ordinary matrix product over the parts and channels. A 3x3 kernel then needs 36 products for a
// pair of channels where the direct way needs 144.
//
// In a volume, the kernel's planes are further terms of those products. The cells come in stacks
// along the depth, and each plane of the input is transformed once for its whole stack.
//
// With three taps along the depth, a cell may instead be a cube of 4x4x4 outputs. Each point's values
// are then transformed along the depth too, just before their products, while they are in the
// first-level cache. A 3x3x3 kernel needs 216 products for a cube, against 432 and the direct 1728.
struct Part {
  Index offset;  // Of its first input. The others follow at the axis's `in_step`.
  int taps[3];   // Kernel positions, or -1.
};

std::vector<Part> parts_of(const Axis& axis, int size) {
  std::vector<Part> parts;
  for (size_t i = 0; i < axis.offsets.size(); ++i) {
    auto distance = [&](const Part& part) { return axis.offsets[i] - part.offset; };
    auto part = std::find_if(parts.begin(), parts.end(), [&](const Part& part) {
      return distance(part) % axis.in_step == 0 && distance(part) / axis.in_step < size;
    });
    if (part == parts.end()) part = parts.insert(part, {axis.offsets[i], {-1, -1, -1}});
    part->taps[distance(*part) / axis.in_step] = axis.taps[i];
  }
  return parts;
}

template <int R>
struct WinogradPass {
  static constexpr int SIDE = Lines<R>::POINTS, POINTS = SIDE * SIDE;
  struct Square { Part down, across; };

  Images in, out;
  Window window;
  Axis deep, down, across;
  bool cubes;
  Index thickness;             // The planes in a cell.
  Reach reach;                 // Of the cells, along the depth.
  Index stacked;               // The cells in a stack.
  std::vector<Square> parts;
  Index terms = 0;             // Each part, for each plane of the kernel or, with cubes, of its transform.
  Index rows, columns, cells;  // Cells in a plane's column and row, and in the batch.
  Index in_width, out_width;   // The channels, rounded up to whole registers.
  std::vector<float> zeros;    // Stands for a pixel outside the image.

  WinogradPass(Images in, Images out, Window window, const Axis& deep, const Axis& down, const Axis& across, bool cubes)
      : in(in), out(out), window(window), deep(deep), down(down), across(across), cubes(cubes),
        thickness(cubes ? CELL : 1), reach(reach_of({deep})), rows(ceil_div(down.cells, CELL)),
        columns(ceil_div(across.cells, CELL)), in_width(round_up(in.channels, LANES)),
        out_width(round_up(out.channels, LANES)), zeros(std::max(in_width, out_width)) {
    for (const Part& y : parts_of(down, R))
      for (const Part& x : parts_of(across, R)) parts.push_back({y, x});
    if (cubes) reach = {ceil_div(deep.cells, CELL), CELL, reach.low, reach.low + Deep::POINTS - 1};
    terms = (cubes ? Deep::POINTS : deep.offsets.size()) * parts.size();
    // Stacks of about eight planes share most of their inputs, and still read long stretches of rows.
    for (stacked = std::min(reach.cells, 8 / thickness); reach.cells % stacked;) ++stacked;
    cells = in.count * rows * columns * reach.cells;
  }

  const Square& part_of(Index term) const { return parts[term % parts.size()]; }

  // The kernel's position for one of a term's R x R taps, or -1.
  Index tap(Index term, int i) const {
    const int y = part_of(term).down.taps[i / R], x = part_of(term).across.taps[i % R];
    return y < 0 || x < 0 ? -1 : window.tap(deep.taps[term / parts.size()], y, x);
  }

  // How far a term's inputs lie from those of the first, where the planes are `pitch` apart.
  Index offset(Index term, Index pitch) const {
    const Index z = term / parts.size();
    return (cubes ? z : deep.offsets[z] - reach.low) * pitch + term % parts.size() * in_width;
  }

  // A part that lacks its last tap is zero at infinity.
  bool is_zero(Index term, int point) const {
    return (point / SIDE == SIDE - 1 && part_of(term).down.taps[R - 1] < 0) ||
           (point % SIDE == SIDE - 1 && part_of(term).across.taps[R - 1] < 0);
  }

  // In the units of `Covers::cost`, as measured.
  double cost() const {
    double depth = 0;
    for (Index term = 0; term < terms; ++term)
      for (int point = 0; point < POINTS; ++point) depth += is_zero(term, point) ? 0 : in.channels;
    const double vecs = double(out_width / LANES), inputs = double(parts.size() * in_width / LANES);
    const double transforms = most_slots(24) / 24. * inputs + thickness * vecs;
    const double each_point = 8 * transforms + (cubes ? Deep::POINTS * 6 * vecs + 20 * (inputs + vecs) : 6 * vecs);
    return cells * (depth * std::max(vecs, 1.3) + POINTS * each_point) + 10 * depth * vecs;
  }

  struct Place { Index image, plane, row, column; };  // Of a cell's first output, counted in this pass.
  Place place(Index cell) const {
    const Index stack = cell / stacked, slab = stack / columns / rows, first = slab * stacked + cell % stacked;
    return {first / reach.cells, first % reach.cells * thickness, stack / columns % rows * CELL, stack % columns * CELL};
  }

  // Cuts `count` cells from `first` into stacks. Calls body(a stack's place, the cells before it, its cells).
  template <class Body>
  inline __attribute__((always_inline)) void each_stack(Index first, Index count, Body body) const {
    for (Index done = 0, length; done < count; done += length) {
      const Place at = place(first + done);
      body(at, done, length = std::min(count - done, stacked - (first + done) % stacked));
    }
  }

  // A slot of scratch holds the points of one plane of a stack. So many serve any `count` cells in a row.
  Index most_slots(Index count) const {
    const Index stacks = ceil_div(count - 1, stacked) + 1;
    return count * reach.step + stacks * std::max<Index>(reach.extent(1) - reach.step, 0);
  }

  // Writes a part's transformed inputs for a stack, with the points `spacing` apart and the slots `pitch`.
  void transform_inputs(const Span& x, Place at, Index length, Index part, float* to, Index spacing, Index pitch) const {
    const Index top = at.row * down.in_step + parts[part].down.offset;
    const Index left = at.column * across.in_step + parts[part].across.offset;
    Index where[POINTS];
    for (int i = 0; i < SIDE; ++i)
      for (int j = 0; j < SIDE; ++j) {
        const Index row = top + i * down.in_step, column = left + j * across.in_step;
        const bool inside = size_t(row) < size_t(in.height) && size_t(column) < size_t(in.width);
        where[i * SIDE + j] = inside ? in.at(0, 0, row, column) : -1;
      }
    for (Index z = at.plane * deep.in_step + reach.low, end = z + reach.extent(length); z < end; ++z, to += pitch)
      if (size_t(z) < size_t(in.depth))
        transform<typename Lines<R>::Input>(x.from(in.at(at.image, z, 0, 0)), where, in.channels, to, spacing);
      else
        for (int point = 0; point < POINTS; ++point) zero_floats(to + point * spacing, in_width);
  }

  // Transforms the square of pixels that are `where` in a buffer, with -1 for one outside the image.
  template <class Line>
  void transform(const Span& from, const Index* where, Index channels, float* to, Index spacing) const {
    with_type(from, [&](const auto* data) NB_LAMBDA {
      decltype(data) pixels[Line::FROM * Line::FROM], outside = reinterpret_cast<decltype(data)>(zeros.data());
      for (int i = 0; i < Line::FROM * Line::FROM; ++i) pixels[i] = where[i] < 0 ? outside : data + where[i];
      each_register(channels, [&](Index c, int lanes) NB_LAMBDA {
        float* next = to + c;
        both_ways<Line>([&](int i) NB_LAMBDA { return load_some(pixels[i] + c, lanes); },
                        [&](int, Vec value) NB_LAMBDA { store(next, value), next += spacing; });
      });
    });
  }

  // Queues the pixels that cells [first, last) cover in an input or an output, unless it is null.
  void queue_cells(PrefetchQueue& ahead, const Span& span, bool of_input, Index first, Index last) const {
    const Images& images = of_input ? in : out;
    for (last = std::min(last, cells); span.data && terms && first < last;) {
      const Place at = place(first);
      const Index length = std::min(last - first, stacked - first % stacked);
      const Index count = length < stacked ? 1 : std::min((last - first) / stacked, columns - at.column / CELL);
      auto range = [&](const Axis& axis, Index start, Index size, Index side) {
        const Index from = of_input ? start * axis.in_step + axis.offsets.front() : axis.first + start * axis.out_step;
        const Index to = of_input ? (start + size - 1) * axis.in_step + axis.offsets.back() : from + (size - 1) * axis.out_step;
        return std::pair{std::clamp<Index>(from, 0, side), std::clamp<Index>(to + 1, 0, side)};
      };
      const auto [front, back] = range(deep, at.plane, length * thickness, images.depth);
      const auto [top, bottom] = range(down, at.row, CELL, images.height);
      const auto [left, right] = range(across, at.column, count * CELL, images.width);
      const Index run = images.pitch == images.channels ? right - left : 1;
      for (Index z = front; z < back; ++z)
        for (Index row = top; row < bottom; ++row)
          for (Index column = left; column < right; column += run)
            ahead.add(span, images.at(at.image, z, row, column), run * images.channels);
      first += length * count;
    }
  }

  // Where a stack's plane starts in the output.
  Index output_plane(Place at, Index plane) const {
    return out.at(at.image, deep.first + (at.plane + plane) * deep.out_step, 0, 0);
  }

  // Where a cell's outputs are in their plane, or -1 for those past an edge.
  void find_outputs(Place at, Index* where) const {
    for (int i = 0; i < CELL; ++i)
      for (int j = 0; j < CELL; ++j) {
        const Index row = down.first + (at.row + i) * down.out_step;
        const Index column = across.first + (at.column + j) * across.out_step;
        where[i * CELL + j] = row < out.height && column < out.width ? out.at(0, 0, row, column) : -1;
      }
  }
};

template <int R>
std::vector<WinogradPass<R>> winograd_passes(Images in, Images out, Window window, bool transposed, bool cubes) {
  std::vector<WinogradPass<R>> passes;
  each_pass(plain_cover(window.deep, transposed, out.depth), plain_cover(window.down, transposed, out.height),
            plain_cover(window.across, transposed, out.width),
            [&](const Axis& deep, const Axis& down, const Axis& across) {
              passes.emplace_back(in, out, window, deep, down, across, cubes);
            });
  return passes;
}

struct WinogradMethod {
  int taps = 0;  // R, or 0 for the direct way.
  bool cubes = false;
};

// Returns the cheapest method, if it is clearly cheaper than the `direct` cost.
WinogradMethod choose_winograd(Images in, Images out, Window window, bool transposed, double direct) {
  auto cost = [](const auto& passes) {
    double total = 0;
    for (const auto& pass : passes) total += pass.cost();
    return total;
  };
  if (window.down.kernel * window.across.kernel == 1) return {};
  // Cubes have twice the transformed weights, which beyond this size come too slowly from memory.
  const bool may_be_cubes = window.deep.kernel == 3 && window.deep.stride * window.deep.dilation == 1 &&
                            window.taps() * in.channels * out.channels <= 1 << 17;
  WinogradMethod best;
  double least = 0.85 * direct;
  for (bool cubes : {false, true}) {
    if (cubes && !may_be_cubes) break;
    const double two = cost(winograd_passes<2>(in, out, window, transposed, cubes));
    const double three = cost(winograd_passes<3>(in, out, window, transposed, cubes));
    if (std::min(two, three) <= least) least = std::min(two, three), best = {two < three ? 2 : 3, cubes};
  }
  return best;
}
