// Convolutions in which each channel is a group of its own, and their weights' gradient.
//
// Channels go into SIMD lanes. Where cells lie side by side in the input and the output, a row is
// taken as fewer and wider cells, with the weights repeated, so that any channel count fills them.
Index cell_width(Index channels, bool side_by_side) {
  Index width = channels;
  while (side_by_side && width % LANES && width < 8 * LANES) width *= 2;
  return width;
}

struct Depthwise {
  static constexpr int CELLS = 8;  // At a time, so that a weight is loaded once for them all.

  struct Pass {
    Axis deep, down, across;
    std::vector<int> offsets, taps;
    Index width, pitch;  // Of a cell, and of a row of `packed`.
    float* packed;       // The biases, and then the weights of each offset.
    bool has_triples;    // Whether the offsets come in threes that are a cell apart.
  };

  Convolve op;
  Bands bands;
  std::vector<Pass> passes;

  void pack() const {
    const Index channels = op.in.channels;
    for (const Pass& pass : passes)
      for (Index at = 0; at < pass.width; at += channels) {
        if (op.bias.data) copy_floats(pass.packed + at, op.bias.data, channels);
        for (size_t k = 0; k < pass.taps.size(); ++k)
          copy_floats(pass.packed + (k + 1) * pass.pitch + at, op.weight, pass.taps[k] * channels, channels);
      }
  }

  // `COUNT` cells, each of one register, of which `lanes` are wanted.
  template <int COUNT>
  void cells(const Pass& pass, const float* weights, const float* from, Index in_step, Index to,
             Index out_step, int lanes) const {
    Vec sums[COUNT];
    for (Vec& sum : sums) sum = load(weights);
    auto add_taps = [&](auto count) NB_LAMBDA {  // So many at a time, which share their inputs.
      constexpr int taps = decltype(count)::value;
      for (const int *offset = pass.offsets.data(), *end = offset + pass.offsets.size(); offset != end; offset += taps) {
        Vec factors[taps];
        for (Vec& factor : factors) factor = load(weights += pass.pitch);
        const float* input = from + *offset;
#pragma GCC unroll 10
        for (int i = 0; i < COUNT + taps - 1; ++i, input += in_step) {
          const Vec value = load(input);
#pragma GCC unroll 3
          for (int k = 0; k < taps; ++k)
            if (i >= k && i - k < COUNT) sums[i - k] = multiply_add(value, factors[k], sums[i - k]);
        }
      }
    };
    if (pass.has_triples) add_taps(std::integral_constant<int, 3>());
    else add_taps(std::integral_constant<int, 1>());
    Finish finish = op.finish();
    finish.addend = {};  // So that the compiler knows it.
    if (finish.is_plain() && lanes == LANES) {
#pragma GCC unroll 8
      for (int i = 0; i < COUNT; ++i) store(finish.y.data + to + i * out_step, sums[i]);
      return;
    }
    if (finish.ending() == ACTIVATED && lanes == LANES) {
#pragma GCC unroll 8
      for (int i = 0; i < COUNT; ++i) finish.write<ACTIVATED>(to + i * out_step, sums[i], LANES);
      return;
    }
    alignas(64) float values[COUNT * LANES];
    for (int i = 0; i < COUNT; ++i) store(values + i * LANES, sums[i]);
    with_constant<ANY>(finish.ending(), [&](auto ending) {
      for (int i = 0; i < COUNT; ++i) finish.write<ending>(to + i * out_step, load(values + i * LANES), lanes);
    });
  }

  void row(const Pass& pass, const float* from, Index to, Prefetcher& input) const {
    const Index length = pass.across.cells * op.in.channels, width = pass.width;
    const Index in_step = pass.across.in_step * width, out_step = pass.across.out_step * width;
    for (Index cell = 0; cell * width < length;) {
      const bool many = (cell + CELLS) * width <= length;
      const Index filled = std::min(width, length - cell * width);
      Prefetcher later(op.y, to + (cell + 2 * CELLS) * out_step, many * CELLS * out_step, ceil_div(filled, LANES));
      for (Index c = 0; c < filled; c += LANES) {
        later.turn();
        if (many) input.turn();
        (this->*(many ? &Depthwise::cells<CELLS> : &Depthwise::cells<1>))(
            pass, pass.packed + c, from + cell * in_step + c, in_step, to + cell * out_step + c, out_step,
            int(std::min<Index>(LANES, filled - c)));
      }
      cell += many ? CELLS : 1;
    }
  }

  void run(const Band& band, float* scratch) const {
    bands.copy(band, op.x, scratch);
    const Index turns = band.images * band.planes * band.rows * op.out.width * op.out.channels / (CELLS * LANES);
    Prefetcher input(op.x, bands.end(band), bands.advance(), std::max<Index>(turns, 1));
    for (const Pass& pass : passes)
      band.each_row(pass.deep.cells, pass.down.cells, [&](Index n, Index p, Index r) NB_LAMBDA {
        const Index z = pass.deep.first + (band.plane + p) * pass.deep.out_step;
        const Index y = pass.down.first + (band.row + r) * pass.down.out_step;
        row(pass, scratch + bands.cell(n, p, r, 0), op.out.at(band.image + n, z, y, pass.across.first), input);
      });
  }
};

void add_depthwise(Program& program, const Convolve& op) {
  auto d = std::make_shared<Depthwise>();
  d->op = op;
  const Cover deeps = plain_cover(op.window.deep, op.transposed, op.out.depth);
  const Cover downs = plain_cover(op.window.down, op.transposed, op.out.height);
  const Cover acrosses = plain_cover(op.window.across, op.transposed, op.out.width);
  const Reach deep = reach_of(deeps), down = reach_of(downs), across = reach_of(acrosses);
  d->bands = Bands(op.in, deep, down, across, std::max<Index>(32768 / (op.in.channels * deep.step * down.step * across.step), 1));
  program.need_scratch(d->bands.scratch() + LANES);  // The last register may reach past the copy.
  std::vector<Span> packed;
  each_pass(deeps, downs, acrosses, [&](const Axis& zs, const Axis& ys, const Axis& xs) {
    const Index width = cell_width(op.in.channels, xs.in_step * xs.out_step == 1);
    const bool has_triples = xs.offsets.size() == 3 && width == op.in.channels && xs.offsets[2] - xs.offsets[0] == 2 * xs.in_step;
    Depthwise::Pass pass{zs, ys, xs, {}, {}, width, round_up(width, LANES), nullptr, has_triples};
    for (size_t k = 0; k < zs.offsets.size(); ++k)
      for (size_t i = 0; i < ys.offsets.size(); ++i)
        for (size_t j = 0; j < xs.offsets.size(); ++j) {
          pass.offsets.push_back(d->bands.offset(zs.offsets[k], ys.offsets[i], xs.offsets[j]));
          pass.taps.push_back(int(op.window.tap(zs.taps[k], ys.taps[i], xs.taps[j])));
        }
    packed.push_back(program.allocate((pass.taps.size() + 1) * pass.pitch));
    pass.packed = packed.back().data;
    d->passes.push_back(std::move(pass));
  });
  program.add(1, {op.weight, op.bias}, packed, [d](Index, float*) { d->pack(); });
  packed.insert(packed.end(), {op.x, op.gates});
  program.add(d->bands.count(), packed, {op.y}, [d](Index task, float* scratch) { d->run(d->bands[task], scratch); });
}

// Adds one register's share of a row to the sums of `TAPS` taps, which are `pitch` apart. It
// prefetches as much as it reads from each of `ahead`, and moves them on.
template <int TAPS, class T>
void correlate(float* to, Index pitch, const float* x, const int* offsets, Index x_step, const T* dy,
               Index width, Index length, const char* ahead[2]) {
  Vec sums[TAPS];
  for (int k = 0; k < TAPS; ++k) sums[k] = load(to + k * pitch);
  Index at = 0;
  const char *first = ahead[0], *second = ahead[1];
  for (; at + LANES <= length; at += width, x += x_step) {
    const Vec slope = load(dy + at);
    prefetch(first), prefetch(second), first += LANES * sizeof(T), second += LANES * sizeof(T);
#pragma GCC unroll 9
    for (int k = 0; k < TAPS; ++k) sums[k] = multiply_add(load(x + offsets[k]), slope, sums[k]);
  }
  for (; at < length; at += width, x += x_step) {
    const int left = int(length - at);
    for (int k = 0; k < TAPS; ++k) sums[k] = multiply_add(load(x + offsets[k], left), load(dy + at, left), sums[k]);
  }
  for (int k = 0; k < TAPS; ++k) store(to + k * pitch, sums[k]);
  ahead[0] = first, ahead[1] = second;
}

// The bands are cut into slices by shape alone, whose partial results are added in order.
void add_depthwise_gradient(Program& program, const WeightGradient& op) {
  const Sliding deep = op.window.deep, down = op.window.down, across = op.window.across;
  const Index channels = op.image.channels, taps = op.window.taps(), length = op.features.width * channels;
  const Index width = cell_width(channels, across.stride == 1), pitch = round_up(width, LANES);
  const Bands bands(op.image, op.features, op.window,
                    std::max<Index>(32768 / (channels * deep.stride * down.stride * across.stride), 1));
  program.need_scratch(bands.scratch() + LANES);
  const std::vector<int> offsets = bands.offsets(op.window);
  const Index slices = std::min<Index>(bands.count(), 32);
  const Span parts = program.allocate(slices * taps * pitch);
  program.add(slices, {op.x, op.dy}, {parts}, [=](Index slice, float* scratch) {
    float* sums = parts.data + slice * taps * pitch;
    zero_floats(sums, taps * pitch);
    for (Index b = bands.count() * slice / slices; b < bands.count() * (slice + 1) / slices; ++b) {
      const Band band = bands[b];
      bands.copy(band, op.x, scratch);
      for (Index row = 0; row < band.images * band.planes * band.rows; ++row) {
        const Index plane = row / band.rows;
        const float* x = scratch + bands.cell(plane / band.planes, plane % band.planes, row % band.rows, 0);
        with_type(op.dy.from(op.features.at(band.image, band.plane, band.row + row, 0)), [&](auto* dy) {
          using T = std::remove_pointer_t<decltype(dy)>;
          const char* ahead[] = {reinterpret_cast<char*>(dy + length), op.x.address(bands.end(band) + row * length)};
          for (Index c = 0; c < width; c += LANES)
            for (Index k = 0, count; k < taps; k += count) {
              count = taps - k >= 9 ? 9 : taps - k >= 4 ? 4 : 1;
              (count == 9 ? correlate<9, T> : count == 4 ? correlate<4, T> : correlate<1, T>)(
                  sums + k * pitch + c, pitch, x + c, offsets.data() + k, across.stride * width, dy + c, width,
                  length - c, ahead);
            }
        });
      }
    }
  });
  program.add(taps, {parts}, {op.out}, [=](Index tap, float*) {
    float* __restrict to = op.out.data + tap * channels;
    zero_floats(to, channels);
    for (Index slice = 0; slice < slices; ++slice)
      for (Index at = 0; at < width; at += channels)
        for (Index c = 0; c < channels; ++c) to[c] += parts.data[(slice * taps + tap) * pitch + at + c];
  });
}
