// A convolution, plain or transposed, by Winograd's method.
template <int R>
struct WinogradConvolution : WinogradPass<R> {
  using Pass = WinogradPass<R>;
  using Pass::POINTS, Pass::in, Pass::out, Pass::parts, Pass::in_width, Pass::out_width;
  using Pass::terms, Pass::reach, Pass::cubes, Pass::thickness;

  static constexpr Index MOST_CELLS = 24;  // At a time.

  Convolve op;
  DeepFactors factors;
  std::vector<Panel> panels = cut_panels(out.channels);
  // A slot has room for each point, `spacing` apart, and for one more: a point's results take the
  // place of the inputs of the point before. The nth plane of results goes to the nth slot.
  Index spacing = std::max<Index>(parts.size() * in_width, out_width), pitch = odd_lines((POINTS + 1) * spacing);
  std::vector<int> steps[POINTS];
  Index starts[POINTS + 1] = {};  // In `kernel`, which is [point][panel][step][column].
  float* kernel = nullptr;

  WinogradConvolution(const Pass& pass, const Convolve& op) : Pass(pass), op(op) {
    for (int point = 0; point < POINTS; ++point) {
      for (Index term = 0; term < terms; ++term)
        for (int k = 0; k < in.channels && !this->is_zero(term, point); ++k)
          steps[point].push_back(int(this->offset(term, cubes ? spacing : pitch) + k));
      starts[point + 1] = starts[point] + steps[point].size() * out_width;
    }
  }

  // Transforms a term's weights for a register's worth of input channels, from `k`.
  void pack(Index term, Index k) const {
    const Index ci = in.channels, co = out.channels, depth = std::min<Index>(LANES, ci - k);
    Index before[POINTS];  // The steps before these, or -1.
    for (int point = 0; point < POINTS; ++point) {
      const auto at = std::lower_bound(steps[point].begin(), steps[point].end(), this->offset(term, cubes ? spacing : pitch) + k);
      before[point] = this->is_zero(term, point) ? -1 : at - steps[point].begin();
    }
    // With cubes, a term's weights mix those of the kernel's three planes.
    const float* shares = factors.of[cubes ? term / parts.size() : 0];
    const Index next_plane = this->window.tap(op.transposed ? -1 : 1, 0, 0);
    for (Panel panel : panels) {
      alignas(64) float taps[R * R][LANES][MOST_VECS * LANES], square[LANES * LANES];
      const int width = panel.width();
      for (int i = 0; i < R * R; ++i)
        for (int n = 0; n < width; n += LANES) {
          const Index first = panel.first + n;
          const int lanes = int(std::min<Index>(LANES, co - first));
          const Index tap = this->tap(cubes ? term % parts.size() : term, i);
          auto read = [&](Index at, int count) NB_LAMBDA {
            auto of_plane = [&](int z) NB_LAMBDA { return load_some(op.weight, (tap + z * next_plane) * ci * co + at, count); };
            return cubes ? shares[0] * of_plane(0) + shares[1] * of_plane(1) + shares[2] * of_plane(2) : of_plane(0);
          };
          for (int m = 0; m < LANES; ++m)
            if (op.transposed)
              store(square + m * LANES, tap < 0 || m >= lanes ? Vec{} : read((first + m) * ci + k, int(depth)));
            else store(taps[i][m] + n, tap < 0 || m >= depth ? Vec{} : read((k + m) * co + first, lanes));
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

  // With cubes, the slots are followed by one point's transforms along the depth, laid out likewise.
  Index cube_pitch() const { return (Deep::POINTS + 1) * spacing; }
  Index scratch(Index count) const { return this->most_slots(count) * pitch + cubes * count * cube_pitch(); }

  // Sums `depth` of a point's steps from `first`, for each cell. The cells' results are `apart`.
  inline __attribute__((always_inline)) void multiply(int point, int first, int depth, Index count, const float* inputs,
                                                      const int* reads, float* to, Index apart, PrefetchQueue& ahead) const {
    for (Panel panel : panels)
      for (Index cell = 0; cell < count;) {
        const int rows = next_rows(count - cell, panel.vecs), width = panel.width();
        const Product product{inputs, steps[point].data() + first, depth, weights(point, panel) + first * width, width};
        ahead.fetch_some();
        pick_tile(rows, panel.vecs)(product, reads + cell, ZEROS, 0, to + cell * apart + panel.first, apart);
        cell += rows;
      }
  }

  void multiply_squares(Index count, const int* reads, float* scratch, PrefetchQueue& ahead) const {
    ahead.spread_over(POINTS * panels.size() * ceil_div(count, MOST_ROWS));
    for (int point = 0; point < POINTS; ++point, scratch += spacing)
      multiply(point, 0, int(steps[point].size()), count, scratch + spacing, reads, scratch, pitch, ahead);
  }

  void multiply_cubes(Index count, const int* reads, float* scratch, PrefetchQueue& ahead) const {
    ahead.spread_over(POINTS * Deep::POINTS * panels.size() * ceil_div(count, MOST_ROWS));
    float* lines = scratch + this->most_slots(count) * pitch;
    const Index spacing = this->spacing, pitch = this->pitch, apart = cube_pitch();  // Copies, which no store can change.
    const Index inputs = parts.size() * in_width, outputs = out_width;
    int rows[MOST_CELLS];
    for (Index cell = 0; cell < count; ++cell) rows[cell] = int(cell * apart);
    for (int point = 0; point < POINTS; ++point, scratch += spacing) {
      for (Index cell = 0; cell < count; ++cell)
        one_way<Deep::Input>(scratch + spacing + reads[cell], pitch, lines + rows[cell] + spacing, spacing, inputs);
      const int depth = int(steps[point].size() / Deep::POINTS);
      for (int z = 0; z < Deep::POINTS; ++z)
        multiply(point, z * depth, depth, count, lines + spacing, rows, lines + z * spacing, apart, ahead);
      for (Index cell = 0; cell < count; ++cell)
        one_way<Deep::Output>(lines + rows[cell], spacing, scratch + cell * CELL * pitch, pitch, outputs);
    }
  }

  template <int ENDING>
  void run(Index first, Index count, float* scratch) const {
    int reads[MOST_CELLS];  // Each cell's first slot.
    Index slot = 0;
    this->each_stack(first, count, [&](auto at, Index before, Index length) NB_LAMBDA {
      for (size_t part = 0; part < parts.size(); ++part)
        this->transform_inputs(op.x, at, length, part, scratch + slot * pitch + spacing + part * in_width, spacing, pitch);
      for (Index cell = 0; cell < length; ++cell) reads[before + cell] = int((slot + cell * reach.step) * pitch);
      slot += reach.extent(length);
    });
    const Finish finish = op.finish();
    PrefetchQueue ahead;
    for (const Span& span : {op.addend, op.gates, op.y}) this->queue_cells(ahead, span, false, first, first + count);
    this->queue_cells(ahead, op.x, true, first + count, first + 2 * count);  // The thread mostly goes on there.
    if (cubes) multiply_cubes(count, reads, scratch, ahead);
    else multiply_squares(count, reads, scratch, ahead);
    const float* bias = op.bias.data;
    const Index apart = spacing;
    this->each_stack(first, count, [&](auto at, Index before, Index length) NB_LAMBDA {
      Index where[CELL * CELL];
      this->find_outputs(at, where);
      for (Index z = 0; z < std::min(length * thickness, this->deep.cells - at.plane); ++z) {
        const float* sums = scratch + (before * thickness + z) * pitch;
        const Index origin = this->output_plane(at, z);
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
void add_winograd(Program& program, const Convolve& op, bool cubes) {
  using Pass = WinogradConvolution<R>;
  auto passes = std::make_shared<std::vector<Pass>>();
  Index size = 0, cells = 0;
  for (const auto& pass : winograd_passes<R>(op.in, op.out, op.window, op.transposed, cubes)) {
    size += passes->emplace_back(pass, op).starts[Pass::POINTS];
    cells += pass.cells;
  }
  const Span kernel = program.temporary(size);
  // Enough cells at a time to pay for reading the weights, and enough tasks to even out the threads.
  // Cubes take much scratch, so one tile of them is best where the weights fit the second-level cache.
  const Index most = cubes ? rows_for(passes->front().panels.back().vecs) * (size > 1 << 18 ? 2 : 1)
                           : std::clamp<Index>(round_up(cells / (4 * program.threads), 6), 12, Pass::MOST_CELLS);
  const Index in_task = cells < 16 * most * program.threads ? most : 2 * most;
  struct Job { const Pass* pass; Index first, second; };
  std::vector<Job> packing, blocks;
  float* next = kernel.data;
  for (Pass& pass : *passes) {
    pass.kernel = next, next += pass.starts[Pass::POINTS];
    for (Index term = 0; term < pass.terms; ++term)
      for (Index k = 0; k < op.in.channels; k += LANES) packing.push_back({&pass, term, k});
    program.need_scratch(pass.scratch(most));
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
      for (Index done = 0; done < count; done += most)
        pass->template run<decltype(ending)::value>(first + done, std::min(most, count - done), scratch);
    });
  });
}
