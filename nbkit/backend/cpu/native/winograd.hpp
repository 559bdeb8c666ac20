// Winograd's F(2x2, 3x3), for 3x3 kernels at stride 1 with enough channels to pay for it.
//
// A cell is 2x2 outputs, from 4x4 inputs. With the inputs and the kernel each transformed to 16
// points, a cell needs 16 products for each pair of channels where the direct way needs 36. Each
// point is an ordinary matrix product. The weight's gradient is the same thing run backwards.
constexpr Index POINTS = 16, CELLS = 24;  // CELLS are transformed at a time, to stay in cache.

bool suits_winograd(Window window, Images in, Images out) {
  auto suits = [](Sliding s) { return s.kernel == 3 && s.stride == 1 && s.dilation == 1; };
  return suits(window.down) && suits(window.across) && window.down.padding == window.across.padding &&
         std::min(out.height, out.width) >= 4 &&
         in.channels % LANES == 0 && out.channels % LANES == 0 &&
         std::min(in.channels, out.channels) >= 32;
}

// Applies a transform of one line, from FROM values to TO, down and then across a square.
template <int FROM, int TO, class Line>
NB_INLINE void both_ways(const Vec* from, Vec* to, Line line) {
  Vec half[TO * FROM];
#pragma GCC unroll 4
  for (int j = 0; j < FROM; ++j) line(from + j, half + j, FROM);
#pragma GCC unroll 4
  for (int i = 0; i < TO; ++i) line(half + i * FROM, to + i * TO, 1);
}

// The five transforms of a line whose values are `s` apart.
#define NB_LINE(name, ...)                                                                      \
  struct name {                                                                                 \
    inline __attribute__((always_inline)) void operator()(const Vec* v, Vec* out, int s) const { \
      const Vec results[] = {__VA_ARGS__};                                                      \
      for (size_t i = 0; i < sizeof results / sizeof(Vec); ++i) out[i * s] = results[i];        \
    }                                                                                           \
  }
NB_LINE(InputLine, v[0] - v[2 * s], v[s] + v[2 * s], v[2 * s] - v[s], v[s] - v[3 * s]);
NB_LINE(KernelLine, v[0], 0.5f * (v[0] + v[s] + v[2 * s]), 0.5f * (v[0] - v[s] + v[2 * s]), v[2 * s]);
NB_LINE(OutputLine, v[0] + v[s] + v[2 * s], v[s] - v[2 * s] - v[3 * s]);
NB_LINE(OutputLineBack, v[0], v[0] + v[s], v[0] - v[s], -v[s]);
NB_LINE(KernelLineBack, v[0] + 0.5f * (v[s] + v[2 * s]), 0.5f * (v[s] - v[2 * s]),
        0.5f * (v[s] + v[2 * s]) + v[3 * s]);
#undef NB_LINE

struct Winograd {
  Images in, out;
  Index across;  // Cells in a row.
  Bands bands;
  std::vector<Panel> panels;
  std::vector<int> channels, cells;  // Offsets into one point's transformed inputs.
  Index in_plane, out_plane;         // One point's values. The spare line keeps them in other sets.

  Winograd(Images in, Images out, Index padding, Index band_cells)
      : in(in), out(out), across(ceil_div(out.width, 2)), panels(cut_panels(out.channels)),
        in_plane(CELLS * in.channels + 16), out_plane(CELLS * out.channels + 16) {
    bands = Bands(in, {ceil_div(out.height, 2), 2, -padding, 3 - padding},
                  {across, 2, -padding, 3 - padding}, band_cells);
    for (int k = 0; k < in.channels; ++k) channels.push_back(k);
    for (int cell = 0; cell < CELLS; ++cell) cells.push_back(int(cell * in.channels));
  }

  Index scratch() const { return bands.scratch() + POINTS * (in_plane + out_plane); }

  struct Place { Index image, row, column; };
  Place place(const Band& band, Index cell) const {
    return {cell / across / band.rows, cell / across % band.rows, cell % across};
  }

  void transform_inputs(const Band& band, Index first, Index count, const float* copy, float* to) const {
    const Index ci = in.channels, down = bands.row_stride, plane = in_plane;
    for (Index cell = 0; cell < count; ++cell) {
      const Place at = place(band, first + cell);
      const float* from = copy + bands.cell(at.image, at.row, at.column);
      for (Index c = 0; c < ci; c += LANES) {
        Vec values[16], points[16];
#pragma GCC unroll 16
        for (int e = 0; e < 16; ++e) values[e] = load(from + e / 4 * down + e % 4 * ci + c);
        both_ways<4, 4>(values, points, InputLine());
#pragma GCC unroll 16
        for (int e = 0; e < 16; ++e) store(to + e * plane + cell * ci + c, points[e]);
      }
    }
  }

  // Where a cell's four outputs are, or -1 for those past an odd edge.
  void outputs_of(const Band& band, Index cell, Index* where) const {
    const Place at = place(band, cell);
    for (int e = 0; e < 4; ++e) {
      const Index y = 2 * (band.row + at.row) + e / 2, x = 2 * at.column + e % 2;
      where[e] = y < out.height && x < out.width ? out.at(band.image + at.image, y, x) : -1;
    }
  }
};

// `finish(at, sums, count)` writes the output values from `at` on.
template <class Finisher>
void add_winograd(Program& program, Images in, Images out, Index padding, bool transposed, Span x,
                  Span weight, Span bias, Span gates, Span y, Finisher finish) {
  const Index ci = in.channels, co = out.channels;
  const Index cells = out.count * ceil_div(out.height, 2) * ceil_div(out.width, 2);
  const Index wanted = std::clamp<Index>(cells / (4 * program.threads), CELLS, 3 * CELLS);
  auto w = std::make_shared<Winograd>(in, out, transposed ? 2 - padding : padding, wanted);
  program.need_scratch(w->scratch());

  const Span kernel = program.allocate(POINTS * ci * co);  // [point][input][output]
  program.add(ci / LANES, {weight}, {kernel}, [=](Index task, float*) {
    alignas(64) float taps[9][LANES * LANES];
    const Index k = task * LANES;
    for (Index n = 0; n < co; n += LANES) {
      for (int tap = 0; tap < 9; ++tap)
        if (transposed) transpose(taps[tap], LANES, weight.data + ((8 - tap) * co + n) * ci + k, ci);
        else
          for (int i = 0; i < LANES; ++i) store(taps[tap] + i * LANES, load(weight.data + (tap * ci + k + i) * co + n));
      for (int i = 0; i < LANES; ++i) {
        Vec values[9], points[16];
        for (int tap = 0; tap < 9; ++tap) values[tap] = load(taps[tap] + i * LANES);
        both_ways<3, 4>(values, points, KernelLine());
        for (int e = 0; e < 16; ++e) store(kernel.data + (e * ci + k + i) * co + n, points[e]);
      }
    }
  });

  program.add(w->bands.count(), {x, kernel, bias, gates}, {y}, [=](Index task, float* scratch) {
    const Band band = w->bands[task];
    float *inputs = scratch + w->bands.scratch(), *sums = inputs + POINTS * w->in_plane;
    w->bands.copy(band, x.data, scratch);
    const Index total = band.images * band.rows * w->across, plane = w->out_plane;
    for (Index first = 0; first < total; first += CELLS) {
      const Index count = std::min(CELLS, total - first);
      w->transform_inputs(band, first, count, scratch, inputs);
      for (Index e = 0; e < POINTS; ++e)
        for (Panel panel : w->panels) {
          const Product product{inputs + e * w->in_plane, w->channels.data(), int(ci),
                                kernel.data + e * ci * co + panel.first, co};
          for (Index cell = 0; cell < count;) {
            const int rows = next_rows(count - cell, panel.vecs);
            float* to = sums + e * plane + cell * co + panel.first;
            pick_tile(rows, panel.vecs)(product, w->cells.data() + cell, ZEROS, 0, to, co);
            cell += rows;
          }
        }
      for (Index cell = 0; cell < count; ++cell) {
        Index where[4];
        w->outputs_of(band, first + cell, where);
        float* own = sums + cell * co;  // The four outputs take the place of the first four points.
        for (Index n = 0; n < co; n += LANES) {
          Vec points[16], values[4];
#pragma GCC unroll 16
          for (int e = 0; e < 16; ++e) points[e] = load(own + e * plane + n);
          both_ways<4, 2>(points, values, OutputLine());
          const Vec offset = bias.data ? load(bias.data + n) : Vec{};
          for (int e = 0; e < 4; ++e) store(own + e * plane + n, values[e] + offset);
        }
        for (int e = 0; e < 4; ++e)
          if (where[e] >= 0) finish(where[e], own + e * plane, int(co));
      }
    }
  });
}

void add_winograd_gradient(Program& program, Images in, Images out, Index padding, Span x, Span dy,
                           Span gradient) {
  const Index ci = in.channels, co = out.channels, size = POINTS * ci * co;
  auto w = std::make_shared<Winograd>(in, out, padding, 3 * CELLS);
  program.need_scratch(w->scratch());
  // As for the direct gradient, the slices of the sum depend on the shape alone.
  const Index bands = w->bands.count();
  const Index slices = std::clamp<Index>(dy.size / co / 2048 * 2, 2, 16), used = std::min(slices, bands);
  const Span partial = program.allocate(used * size);

  program.add(used, {x, dy}, {partial}, [=](Index slice, float* scratch) {
    float *inputs = scratch + w->bands.scratch(), *slopes = inputs + POINTS * w->in_plane;
    const Index plane = w->out_plane;
    bool fresh = true;
    for (Index index = bands * slice / used; index < bands * (slice + 1) / used; ++index) {
      const Band band = w->bands[index];
      w->bands.copy(band, x.data, scratch);
      const Index total = band.images * band.rows * w->across;
      for (Index first = 0; first < total; first += CELLS, fresh = false) {
        const Index count = std::min(CELLS, total - first);
        w->transform_inputs(band, first, count, scratch, inputs);
        for (Index cell = 0; cell < count; ++cell) {
          Index where[4];
          w->outputs_of(band, first + cell, where);
          for (Index n = 0; n < co; n += LANES) {
            Vec values[4], points[16];
            for (int e = 0; e < 4; ++e) values[e] = where[e] < 0 ? Vec{} : load(dy.data + where[e] + n);
            both_ways<2, 4>(values, points, OutputLineBack());
#pragma GCC unroll 16
            for (int e = 0; e < 16; ++e) store(slopes + e * plane + cell * co + n, points[e]);
          }
        }
        for (Index e = 0; e < POINTS; ++e)
          for (Panel panel : w->panels) {
            const Product product{inputs + e * w->in_plane, w->cells.data(), int(count),
                                  slopes + e * plane + panel.first, co};
            for (Index k = 0; k < ci;) {
              const int rows = next_rows(ci - k, panel.vecs);
              float* sums = partial.data + slice * size + (e * ci + k) * co + panel.first;
              pick_tile(rows, panel.vecs)(product, w->channels.data() + k, fresh ? ZEROS : sums,
                                          fresh ? 0 : co, sums, co);
              k += rows;
            }
          }
      }
    }
  });

  program.add(ci / LANES, {partial}, {gradient}, [=](Index task, float*) {
    for (Index at = task * LANES * co; at < (task + 1) * LANES * co; at += LANES) {
      Vec points[16] = {}, taps[9];
      for (Index slice = 0; slice < used; ++slice)
        for (int e = 0; e < 16; ++e) points[e] += load(partial.data + slice * size + e * ci * co + at);
      both_ways<4, 3>(points, taps, KernelLineBack());
      for (int tap = 0; tap < 9; ++tap) store(gradient.data + tap * ci * co + at, taps[tap]);
    }
  });
}
