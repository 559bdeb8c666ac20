// Direct convolution and transposed convolution, with all that follows applied in cache.

struct Pass {
  Axis deep, down, across;
  std::vector<int> steps;
  // A row of biases and then a row of weights for each step, one panel after another.
  float* packed;

  float* panel(Panel p) const { return packed + p.first * Index(steps.size() + 1); }
};

struct Convolution {
  Images in, out;
  Window window;
  bool transposed;
  Finish finish;
  Span x, weight;
  const float* bias;
  Bands bands;
  std::vector<Pass> passes;
  std::vector<Panel> panels;

  // Lays out the weights of one input offset. Places that no tap reaches stay zero.
  void pack(const Pass& pass, Index offset) const {
    const Axis &down = pass.down, &across = pass.across;
    const Index ci = in.channels, co = out.channels, per_row = across.offsets.size();
    const Index per_plane = down.offsets.size() * per_row;
    for (Index place = 0; place < down.block * across.block; ++place)
      for (Panel panel : panels) {
        Index first = std::max<Index>(panel.first, place * co), width = panel.width();
        Index count = std::min(panel.first + width, (place + 1) * co) - first;
        if (count <= 0) continue;
        Index channel = first - place * co;
        float* to = pass.panel(panel) + first - panel.first;
        if (offset == 0 && bias) copy_floats(to, bias + channel, count);
        if (pass.steps.empty()) continue;
        int i = down.taps[offset % per_plane / per_row * down.block + place / across.block];
        int j = across.taps[offset % per_row * across.block + place % across.block];
        if (i < 0 || j < 0) continue;
        const Span tap = weight.from(window.tap(pass.deep.taps[offset / per_plane], i, j) * ci * co);
        const Matrix matrix = transposed ? Matrix{tap, 1, ci} : Matrix{tap, co, 1};
        matrix.from(0, channel).copy(to + (1 + offset * ci) * width, width, ci, count);
      }
  }

  // The cells of a band in one pass: where each reads, and the first output pixel of its block.
  struct Cells {
    int *reads, *writes, *ys, *xs;
    Index count;
  };

  Index scratch() const { return bands.scratch() + 4 * bands.most_cells(); }

  Cells list(const Band& band, const Pass& pass, float* scratch) const {
    int* table = reinterpret_cast<int*>(scratch + bands.scratch());
    const Index most = bands.most_cells();
    Cells cells{table, table + most, table + 2 * most, table + 3 * most, 0};
    const Axis &down = pass.down, &across = pass.across;
    const int columns = int(across.cells), left = int(across.first), step = int(across.out_step);
    const int read_step = bands.cell(0, 0, 0, 1), write_step = int(step * out.pitch);
    const bool blocks = down.block * across.block > 1;
    band.each_row(pass.deep.cells, down.cells, [&](Index n, Index p, Index r) NB_LAMBDA {
      const int read = bands.cell(n, p, r, 0), write = int(out.at(n, p * pass.deep.out_step, r * down.out_step, 0));
      const int top = int(down.first + (band.row + r) * down.out_step);
      const Index at = cells.count;
      for (int i = 0; i < columns; ++i) cells.reads[at + i] = read + i * read_step;
      for (int i = 0; i < columns; ++i) cells.writes[at + i] = write + i * write_step;
      if (blocks)
        for (int i = 0; i < columns; ++i) cells.ys[at + i] = top, cells.xs[at + i] = left + i * step;
      cells.count += columns;
    });
    return cells;
  }

  // A block may hang over the image's edge.
  template <int ENDING>
  void write_block(const Finish& finish, const Pass& pass, Index at, Index top, Index left, const float* sums) const {
    const Index co = out.channels, skip = std::max<Index>(-left, 0);
    const Index count = (std::min(pass.across.block, out.width - left) - skip) * co;
    const Index rows = std::min(pass.down.block, out.height - top);
    for (Index r = std::max<Index>(-top, 0); r < rows; ++r)
      finish.write<ENDING>(at + out.at(0, 0, r, skip), sums + (r * pass.across.block + skip) * co, int(count));
  }

  // Computes panels [first, last) of a band.
  template <int ENDING>
  void run(const Band& band, Index first, Index last, float* scratch) const {
    alignas(64) float sums[(MOST_ROWS * MOST_VECS + 1) * LANES];
    const Finish finish = this->finish;  // A copy, which no store can change.
    const float* inputs = bands.view(band, x, scratch);
    for (const Pass& pass : passes) {
      const Cells cells = list(band, pass, scratch);
      const bool blocks = pass.down.block * pass.across.block > 1;
      const Index origin = out.at(band.image, pass.deep.first + band.plane * pass.deep.out_step,
                                  pass.down.first + band.row * pass.down.out_step, pass.across.first);
      const Index ahead = 3 * MOST_ROWS * pass.across.out_step * out.pitch;
      for (Index p = first; p < last; ++p) {
        const Panel panel = panels[p];
        const int width = panel.width();
        const int count = int(std::min<Index>(width, out.channels - panel.first));
        const float* biases = pass.panel(panel);
        const Product product{inputs, pass.steps.data(), int(pass.steps.size()), biases + width, width};
        for (Index cell = 0; cell < cells.count;) {
          const int rows = next_rows(cells.count - cell, panel.vecs);
          pick_tile(rows, panel.vecs)(product, cells.reads + cell, biases, 0, sums, width);
          for (int m = 0; m < rows; ++m, ++cell) {
            const Index at = origin + cells.writes[cell];
            if (blocks) {
              write_block<ENDING>(finish, pass, at, cells.ys[cell], cells.xs[cell], sums + m * width);
              continue;
            }
            for (int n = 0; n < count; n += 16) finish.prefetch_at(at + ahead + panel.first + n);
            finish.write<ENDING>(at + panel.first, sums + m * width, count);
          }
        }
      }
    }
  }
};

void add_convolution(Program& program, const Convolve& op) {
  const auto [deeps, downs, acrosses, cost] = choose_covers(op.window, op.transposed, op.in, op.out);
  if (const auto [taps, cubes] = choose_winograd(op.in, op.out, op.window, op.transposed, cost * op.in.count); taps)
    return taps == 2 ? add_winograd<2>(program, op, cubes) : add_winograd<3>(program, op, cubes);

  auto c = std::make_shared<Convolution>();
  c->in = op.in, c->out = op.out, c->window = op.window;
  c->transposed = op.transposed, c->finish = op.finish();
  c->x = op.x, c->weight = op.weight, c->bias = op.bias.data;
  Reach deep = reach_of(deeps), down = reach_of(downs), across = reach_of(acrosses);
  // Enough tasks to even out the threads, and a band's input small enough to stay in cache.
  Index tasks = program.threads == 1 ? 1 : 8 * program.threads;
  Index cells = c->in.count * deep.cells * down.cells * across.cells;
  Index fitting = 32768 / (c->in.channels * deep.extent(1) * down.step * across.step);
  Index wanted = std::clamp<Index>(std::min(cells / tasks, fitting), 24, 1024);
  c->bands = Bands(c->in, deep, down, across, wanted);
  program.need_scratch(c->scratch());

  Index columns = downs[0].block * acrosses[0].block * c->out.channels;
  c->panels = cut_panels(columns);
  std::vector<Span> packed;
  std::vector<std::pair<Index, Index>> packing;  // Pass and offset.
  each_pass(deeps, downs, acrosses, [&](const Axis& zs, const Axis& ys, const Axis& xs) {
    Pass pass{zs, ys, xs, {}, nullptr};
    for (Index dz : zs.offsets)
      for (Index dy : ys.offsets)
        for (Index dx : xs.offsets)
          for (int k = 0; k < c->in.channels; ++k) pass.steps.push_back(c->bands.offset(dz, dy, dx) + k);
    packed.push_back(program.allocate((pass.steps.size() + 1) * round_up(columns, LANES)));
    pass.packed = packed.back().data;
    for (Index i = 0; i < std::max<Index>(pass.steps.size() / c->in.channels, 1); ++i)
      packing.emplace_back(c->passes.size(), i);
    c->passes.push_back(std::move(pass));
  });
  program.add(packing.size(), {op.weight, op.bias}, packed, [c, packing](Index task, float*) {
    c->pack(c->passes[packing[task].first], packing[task].second);
  });

  using Run = void (Convolution::*)(const Band&, Index, Index, float*) const;
  const Run runs[] = {&Convolution::run<ACTIVATED>, &Convolution::run<GATED>, &Convolution::run<ANY>};
  const Run run = runs[c->finish.ending()];
  Index panels = c->panels.size();
  Index cuts = std::min(ceil_div(tasks, c->bands.count()), panels);
  packed.insert(packed.end(), {op.x, op.addend, op.gates});
  program.add(c->bands.count() * cuts, packed, {op.y}, [=](Index task, float* scratch) {
    Index cut = task % cuts;
    ((*c).*run)(c->bands[task / cuts], panels * cut / cuts, panels * (cut + 1) / cuts, scratch);
  });
}
