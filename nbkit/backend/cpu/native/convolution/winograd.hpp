// Convolutions by Winograd's method, where there are enough channels to pay for it.
//
// A cell is 4x4 outputs of a pass. Along each axis the pass's taps are cut into parts of up to R,
// each of which is a small convolution at stride 1: a 3x3 kernel is one part, and a 4x4 kernel at
// stride 2 is four. Inputs and kernels are transformed to 25 or 36 points, and each point is an
// ordinary matrix product over the parts and channels. A 3x3 kernel then needs 36 products for a
// pair of channels where the direct way needs 144.
//
// In a volume, the kernel's planes are further terms of those products. Cells are counted along the
// depth first, so that a plane of the input is transformed once for a whole stack of cells.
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
  Reach reach;  // Along the depth.
  std::vector<Square> parts;
  Index terms = 0;             // Each part, for each plane of the kernel.
  Index rows, columns, cells;  // Cells in a plane's column and row, and in the batch.
  Index in_width, out_width;   // The channels, rounded up to whole registers.
  std::vector<float> zeros;    // Stands for a pixel outside the image.

  WinogradPass(Images in, Images out, Window window, const Axis& deep, const Axis& down, const Axis& across)
      : in(in), out(out), window(window), deep(deep), down(down), across(across), reach(reach_of({deep})),
        rows(ceil_div(down.cells, CELL)), columns(ceil_div(across.cells, CELL)),
        cells(in.count * rows * columns * deep.cells),
        in_width(round_up(in.channels, LANES)), out_width(round_up(out.channels, LANES)),
        zeros(std::max(in_width, out_width)) {
    for (const Part& y : parts_of(down, R))
      for (const Part& x : parts_of(across, R)) parts.push_back({y, x});
    terms = deep.offsets.size() * parts.size();
  }

  const Square& part_of(Index term) const { return parts[term % parts.size()]; }

  // The kernel's position for one of a term's R x R taps, or -1.
  Index tap(Index term, int i) const {
    const int y = part_of(term).down.taps[i / R], x = part_of(term).across.taps[i % R];
    return y < 0 || x < 0 ? -1 : window.tap(deep.taps[term / parts.size()], y, x);
  }

  // How far a term's inputs lie from those of the first, where slots are `pitch` apart.
  Index offset(Index term, Index pitch) const {
    return (deep.offsets[term / parts.size()] - reach.low) * pitch + term % parts.size() * in_width;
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
    const double vecs = double(out_width / LANES), slots = most_slots(24) / 24.;
    const double transforms = slots * (parts.size() * in_width / LANES) + vecs;
    return cells * (depth * std::max(vecs, 1.3) + POINTS * (6 * vecs + 8 * transforms)) + 10 * depth * vecs;
  }

  struct Place { Index image, plane, row, column; };  // Of a cell's first output, counted in this pass.
  Place place(Index cell) const {
    const Index stack = cell / deep.cells;
    return {stack / columns / rows, cell % deep.cells, stack / columns % rows * CELL, stack % columns * CELL};
  }

  // Cuts `count` cells from `first` into stacks. Calls body(a stack's place, the cells before it, its cells).
  template <class Body>
  inline __attribute__((always_inline)) void each_stack(Index first, Index count, Body body) const {
    for (Index done = 0, length; done < count; done += length) {
      const Place at = place(first + done);
      body(at, done, length = std::min(count - done, deep.cells - at.plane));
    }
  }

  // A slot of scratch holds the points of one plane of a stack. So many serve any `count` cells in a row.
  Index most_slots(Index count) const {
    const Index stacks = ceil_div(count - 1, deep.cells) + 1;
    return count * reach.step + stacks * std::max<Index>(reach.extent(1) - reach.step, 0);
  }

  // Writes a part's transformed inputs for a stack, with the points `plane` apart and the slots `pitch`.
  void transform_inputs(const Span& x, Place at, Index length, Index part, float* to, Index plane, Index pitch) const {
    const Index top = at.row * down.in_step + parts[part].down.offset;
    const Index left = at.column * across.in_step + parts[part].across.offset;
    Index where[POINTS];
    for (int i = 0; i < SIDE; ++i)
      for (int j = 0; j < SIDE; ++j) {
        const Index row = top + i * down.in_step, column = left + j * across.in_step;
        const bool inside = size_t(row) < size_t(in.height) && size_t(column) < size_t(in.width);
        where[i * SIDE + j] = inside ? in.at(0, 0, row, column) : -1;
      }
    for (Index z = at.plane * reach.step + reach.low, end = z + reach.extent(length); z < end; ++z, to += pitch)
      if (size_t(z) < size_t(in.depth))
        transform<typename Lines<R>::Input>(x.from(in.at(at.image, z, 0, 0)), where, in.channels, to, plane);
      else
        for (int point = 0; point < POINTS; ++point) zero_floats(to + point * plane, in_width);
  }

  // Transforms the square of pixels that are `where` in a buffer, with -1 for one outside the image.
  template <class Line>
  void transform(const Span& from, const Index* where, Index channels, float* to, Index plane) const {
    with_type(from, [&](const auto* data) NB_LAMBDA {
      decltype(data) pixels[Line::FROM * Line::FROM], outside = reinterpret_cast<decltype(data)>(zeros.data());
      for (int i = 0; i < Line::FROM * Line::FROM; ++i) pixels[i] = where[i] < 0 ? outside : data + where[i];
      each_register(channels, [&](Index c, int lanes) NB_LAMBDA {
        float* next = to + c;
        both_ways<Line>([&](int i) NB_LAMBDA { return load_some(pixels[i] + c, lanes); },
                        [&](int, Vec value) NB_LAMBDA { store(next, value), next += plane; });
      });
    });
  }

  // Queues the pixels that cells [first, last) cover in an input or an output, unless it is null.
  void queue_cells(PrefetchQueue& ahead, const Span& span, bool of_input, Index first, Index last) const {
    const Images& images = of_input ? in : out;
    for (last = std::min(last, cells); span.data && terms && first < last;) {
      const Place at = place(first);
      const Index length = std::min(last - first, deep.cells - at.plane);
      const Index count = deep.cells > 1 ? 1 : std::min(last - first, columns - at.column / CELL);
      auto range = [&](const Axis& axis, Index start, Index size, Index side) {
        const Index from = of_input ? start * axis.in_step + axis.offsets.front() : axis.first + start * axis.out_step;
        const Index to = of_input ? (start + size - 1) * axis.in_step + axis.offsets.back() : from + (size - 1) * axis.out_step;
        return std::pair{std::clamp<Index>(from, 0, side), std::clamp<Index>(to + 1, 0, side)};
      };
      const auto [front, back] = range(deep, at.plane, length, images.depth);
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

  // Where the plane of a stack's cell starts in the output.
  Index output_plane(Place at, Index cell) const {
    return out.at(at.image, deep.first + (at.plane + cell) * deep.out_step, 0, 0);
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
std::vector<WinogradPass<R>> winograd_passes(Images in, Images out, Window window, bool transposed) {
  std::vector<WinogradPass<R>> passes;
  each_pass(plain_cover(window.deep, transposed, out.depth), plain_cover(window.down, transposed, out.height),
            plain_cover(window.across, transposed, out.width),
            [&](const Axis& deep, const Axis& down, const Axis& across) { passes.emplace_back(in, out, window, deep, down, across); });
  return passes;
}

// Returns the R that is clearly cheaper than the `direct` cost, or 0.
int choose_winograd(Images in, Images out, Window window, bool transposed, double direct) {
  auto cost = [](const auto& passes) {
    double total = 0;
    for (const auto& pass : passes) total += pass.cost();
    return total;
  };
  if (window.down.kernel * window.across.kernel == 1) return 0;
  const double two = cost(winograd_passes<2>(in, out, window, transposed));
  const double three = cost(winograd_passes<3>(in, out, window, transposed));
  return std::min(two, three) > 0.85 * direct ? 0 : two < three ? 2 : 3;
}

template <int R>
struct WinogradConvolution : WinogradPass<R> {
  using Pass = WinogradPass<R>;
  using Pass::POINTS, Pass::in, Pass::out, Pass::parts, Pass::terms, Pass::reach, Pass::in_width, Pass::out_width;

  static constexpr Index MOST_CELLS = 24;  // At a time.

  Convolve op;
  std::vector<Panel> panels = cut_panels(out.channels);
  // A slot has a plane for each point, and one more: a point's results take the place of the inputs
  // of the point before. Those of the nth cell go to the nth slot.
  Index plane = std::max<Index>(parts.size() * in_width, out_width), pitch = odd_lines((POINTS + 1) * plane);
  std::vector<int> steps[POINTS];
  Index starts[POINTS + 1] = {};  // In `kernel`, which is [point][panel][step][column].
  float* kernel = nullptr;

  WinogradConvolution(const Pass& pass, const Convolve& op) : Pass(pass), op(op) {
    for (int point = 0; point < POINTS; ++point) {
      for (Index term = 0; term < terms; ++term)
        for (int k = 0; k < in.channels && !this->is_zero(term, point); ++k)
          steps[point].push_back(int(this->offset(term, pitch) + k));
      starts[point + 1] = starts[point] + steps[point].size() * out_width;
    }
  }

  // Transforms a term's weights for a register's worth of input channels, from `k`.
  void pack(Index term, Index k) const {
    const Index ci = in.channels, co = out.channels, depth = std::min<Index>(LANES, ci - k);
    Index before[POINTS];  // The steps before these, or -1.
    for (int point = 0; point < POINTS; ++point) {
      const auto at = std::lower_bound(steps[point].begin(), steps[point].end(), this->offset(term, pitch) + k);
      before[point] = this->is_zero(term, point) ? -1 : at - steps[point].begin();
    }
    for (Panel panel : panels) {
      alignas(64) float taps[R * R][LANES][MOST_VECS * LANES], square[LANES * LANES];
      const int width = panel.width();
      for (int i = 0; i < R * R; ++i)
        for (int n = 0; n < width; n += LANES) {
          const Index tap = this->tap(term, i), first = panel.first + n;
          const int lanes = int(std::min<Index>(LANES, co - first));
          const Span from = op.weight.from(std::max<Index>(tap, 0) * ci * co);
          for (int m = 0; m < LANES; ++m)
            if (op.transposed)
              store(square + m * LANES, tap < 0 || m >= lanes ? Vec{} : load_some(from, (first + m) * ci + k, int(depth)));
            else store(taps[i][m] + n, tap < 0 || m >= depth ? Vec{} : load_some(from, (k + m) * co + first, lanes));
          if (op.transposed) transpose(taps[i][0] + n, MOST_VECS * LANES, square, LANES);
        }
      float* to[POINTS];
      for (int point = 0; point < POINTS; ++point)
        to[point] = before[point] < 0 ? nullptr : weights(point, panel) + before[point] * width;
      for (Index m = 0; m < depth; ++m)
        for (int n = 0; n < width; n += LANES)
          both_ways<typename Lines<R>::Kernel>(
              [&](int i) NB_LAMBDA { return load(taps[i][m] + n); },
              [&](int point, Vec value) NB_LAMBDA { if (to[point]) store(to[point] + m * width + n, value); });
    }
  }

  float* weights(int point, Panel panel) const { return kernel + starts[point] + panel.first * steps[point].size(); }

  void multiply(Index count, const int* reads, float* scratch, PrefetchQueue& ahead) const {
    ahead.spread_over(POINTS * panels.size() * ceil_div(count, MOST_ROWS));
    for (int point = 0; point < POINTS; ++point) {
      const int depth = int(steps[point].size());
      for (Panel panel : panels)
        for (Index cell = 0; cell < count;) {
          const int rows = next_rows(count - cell, panel.vecs);
          float* own = scratch + point * plane;
          const Product product{own + plane, steps[point].data(), depth, weights(point, panel), panel.width()};
          ahead.fetch_some();
          pick_tile(rows, panel.vecs)(product, reads + cell, ZEROS, 0, own + cell * pitch + panel.first, pitch);
          cell += rows;
        }
    }
  }

  // The same thread will go on to so many `following` cells.
  template <int ENDING>
  void run(Index first, Index count, Index following, float* scratch) const {
    int reads[MOST_CELLS];  // Each cell's first slot.
    Index slot = 0;
    this->each_stack(first, count, [&](auto at, Index before, Index length) NB_LAMBDA {
      for (size_t part = 0; part < parts.size(); ++part)
        this->transform_inputs(op.x, at, length, part, scratch + slot * pitch + plane + part * in_width, plane, pitch);
      for (Index cell = 0; cell < length; ++cell) reads[before + cell] = int((slot + cell * reach.step) * pitch);
      slot += reach.extent(length);
    });
    const Finish finish = op.finish();
    PrefetchQueue ahead;
    for (const Span& span : {op.addend, op.gates, op.y}) this->queue_cells(ahead, span, false, first, first + count);
    this->queue_cells(ahead, op.x, true, first + count, first + count + following);
    multiply(count, reads, scratch, ahead);
    const float* bias = op.bias.data;
    const Index apart = plane;
    this->each_stack(first, count, [&](auto at, Index before, Index length) NB_LAMBDA {
      Index where[CELL * CELL];
      this->find_outputs(at, where);
      for (Index cell = 0; cell < length; ++cell) {
        const float* sums = scratch + (before + cell) * pitch;
        const Index origin = this->output_plane(at, cell);
        each_register(out.channels, [&](Index c, int lanes) NB_LAMBDA {
          const Vec offset = bias ? load_some(bias + c, lanes) : Vec{};
          both_ways<typename Lines<R>::Output>(
              [&](int point) NB_LAMBDA { return load(sums + point * apart + c); },
              [&](int i, Vec value) NB_LAMBDA { if (where[i] >= 0) finish.write<ENDING>(origin + where[i] + c, value + offset, lanes); });
        });
      }
    });
  }
};

template <int R>
void add_winograd(Program& program, const Convolve& op) {
  using Pass = WinogradConvolution<R>;
  auto passes = std::make_shared<std::vector<Pass>>();
  Index size = 0, cells = 0;
  for (const auto& pass : winograd_passes<R>(op.in, op.out, op.window, op.transposed)) {
    size += passes->emplace_back(pass, op).starts[Pass::POINTS];
    cells += pass.cells;
  }
  const Span kernel = program.temporary(size);
  // Enough cells at a time to pay for reading the weights, and enough tasks to even out the threads.
  const Index most = std::clamp<Index>(round_up(cells / (4 * program.threads), 6), 12, Pass::MOST_CELLS);
  const Index in_task = cells < 16 * most * program.threads ? most : 2 * most;
  struct Job { const Pass* pass; Index first, second; };
  std::vector<Job> packing, blocks;
  float* next = kernel.data;
  for (Pass& pass : *passes) {
    pass.kernel = next, next += pass.starts[Pass::POINTS];
    for (Index term = 0; term < pass.terms; ++term)
      for (Index k = 0; k < op.in.channels; k += LANES) packing.push_back({&pass, term, k});
    program.need_scratch(pass.most_slots(most) * pass.pitch);
  }
  for (Index first = 0; first < passes->front().cells; first += in_task)  // No pass has more cells.
    for (const Pass& pass : *passes)
      if (first < pass.cells) blocks.push_back({&pass, first, std::min(in_task, pass.cells - first)});
  program.add(packing.size(), {op.weight}, {kernel}, [passes, packing](Index task, float*) {
    packing[task].pass->pack(packing[task].first, packing[task].second);
  });
  with_constant<ANY>(op.finish().ending(), [&](auto ending) {
    program.add(blocks.size(), {op.x, kernel, op.bias, op.addend, op.gates}, {op.y}, [passes, blocks, most](Index task, float* scratch) {
      const auto [pass, first, count] = blocks[task];
      for (Index done = 0; done < count; done += most) {
        const Index now = std::min(most, count - done);
        pass->template run<decltype(ending)::value>(first + done, now, count - done - now, scratch);
      }
    });
  });
}
