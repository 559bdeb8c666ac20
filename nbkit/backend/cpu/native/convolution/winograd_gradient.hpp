// A weight's gradient by Winograd's method: the convolution run backwards.
//
// Each point's gradient is a matrix product over the cells. A slice's is gathered in scratch, and
// only what it gives for the taps is stored. Many feature channels are taken some at a time, which
// keeps that scratch small and gives more tasks for fewer slices.
template <int R>
struct WinogradGradient : WinogradPass<R> {
  using Pass = WinogradPass<R>;
  using Pass::POINTS, Pass::in, Pass::out, Pass::parts, Pass::in_width, Pass::out_width, Pass::cells;
  using Pass::terms, Pass::reach, Pass::cubes, Pass::thickness;

  static constexpr Index MOST_CELLS = 64;  // In a block, whose cells are transformed together.

  WeightGradient op;
  std::vector<Panel> panels = cut_panels(out.channels);
  Index blocks = ceil_div(cells, MOST_CELLS / thickness), most = ceil_div(cells, blocks);
  // A slot has room for each point, `spacing` apart: the output's gradient, and then each part's
  // input. The nth slot has the nth plane of gradients.
  Index spacing = out_width + parts.size() * in_width, pitch = odd_lines(POINTS * spacing);
  // With cubes, the slots are followed by one point's transforms along the depth. Then come the sums.
  Index slots_size = this->most_slots(most) * pitch, cube_pitch = cubes ? odd_lines(Deep::POINTS * spacing) : 0;
  Index point_size = odd_lines(in.channels * out_width);
  std::vector<int> channel_rows;

  WinogradGradient(const Pass& pass, const WeightGradient& op) : Pass(pass), op(op) {
    for (int k = 0; k < MOST_ROWS; ++k) channel_rows.push_back(k);
  }

  Index scratch() const { return slots_size + most * cube_pitch + terms * POINTS * point_size; }
  float* sums(float* scratch, Index term, int point) const {
    return scratch + slots_size + most * cube_pitch + (term * POINTS + point) * point_size;
  }

  // Adds a block to the sums of terms [first, last).
  void add_block(Index block, bool is_first, Index first, Index last, float* scratch) const {
    const Index start = cells * block / blocks, count = cells * (block + 1) / blocks - start;
    int reads[MOST_CELLS];  // Each cell's first slot.
    Index slot = 0;
    this->each_stack(start, count, [&](auto at, Index before, Index length) NB_LAMBDA {
      Index where[CELL * CELL];
      this->find_outputs(at, where);
      for (Index z = 0; z < length * thickness; ++z) {
        float* to = scratch + (before * thickness + z) * pitch;
        if (at.plane + z < out.depth)
          this->template transform<typename Lines<R>::OutputBack>(op.dy.from(this->output_plane(at, z)), where, out.channels, to, spacing);
        else
          for (int point = 0; point < POINTS; ++point) zero_floats(to + point * spacing, out_width);
      }
      for (Index cell = 0; cell < length; ++cell) reads[before + cell] = int((slot + cell * reach.step) * pitch);
      for (Index term = first; term < std::min<Index>(last, first + parts.size()); ++term) {
        const Index part = term % parts.size();
        this->transform_inputs(op.x, at, length, part, scratch + slot * pitch + out_width + part * in_width, spacing, pitch);
      }
      slot += reach.extent(length);
    });
    PrefetchQueue ahead;
    this->queue_cells(ahead, op.dy, false, start + count, start + 2 * count);
    this->queue_cells(ahead, op.x, true, start + count, start + 2 * count);
    ahead.spread_over(POINTS * (last - first) * panels.size() * ceil_div(in.channels, MOST_ROWS));
    float* lines = scratch + slots_size;
    int cube_reads[MOST_CELLS];
    for (Index cell = 0; cubes && cell < count; ++cell) cube_reads[cell] = int(cell * cube_pitch);
    const int* steps = cubes ? cube_reads : reads;
    const Index apart = cubes ? cube_pitch : pitch;
    for (int point = 0; point < POINTS; ++point) {
      const float* own = scratch + point * spacing;
      for (Index cell = 0; cubes && cell < count; ++cell) {
        float* to = lines + cube_reads[cell];
        one_way<Deep::OutputBack>(own + cell * CELL * pitch, pitch, to, spacing, out_width);
        one_way<Deep::Input>(own + out_width + reads[cell], pitch, to + out_width, spacing, spacing - out_width);
      }
      for (Index term = first; term < last; ++term) {
        if (this->is_zero(term, point)) continue;
        const float* slopes = cubes ? lines + term / parts.size() * spacing : own;
        const float* inputs = out_width + (cubes ? lines + this->offset(term, spacing) : own + this->offset(term, pitch));
        for (Panel panel : panels)
          for (Index k = 0; k < in.channels;) {
            const int rows = next_rows(in.channels - k, panel.vecs), width = panel.width();
            const Product product{inputs + k, steps, int(count), slopes + panel.first, apart};
            float* to = sums(scratch, term, point) + panel.first * in.channels + k * width;
            ahead.fetch_some();
            pick_tile(rows, panel.vecs)(product, channel_rows.data(), is_first ? ZEROS : to, is_first ? 0 : width, to, width);
            k += rows;
          }
      }
    }
  }

  // Transforms the sums back along the depth. The first terms then have those of the kernel's planes.
  void undo_cubes(float* scratch) const {
    const Index apart = parts.size() * POINTS * point_size;
    one_way<Deep::KernelBack>(sums(scratch, 0, 0), apart, sums(scratch, 0, 0), apart, apart);
  }

  // Points that `is_zero` hold anything, but reach only the taps that the part lacks.
  void store_taps(Index term, float* scratch, float* weights, Index width) const {
    float* taps[R * R];
    for (int i = 0; i < R * R; ++i)
      taps[i] = this->tap(term, i) < 0 ? nullptr : weights + this->tap(term, i) * in.channels * width;
    const float* from = sums(scratch, term, 0);
    const Index apart = point_size;
    for (Panel panel : panels)
      for (Index k = 0; k < in.channels; ++k)
        for (Index n = panel.first; n < panel.first + panel.width(); n += LANES, from += LANES)
          both_ways<typename Lines<R>::KernelBack>(
              [&](int point) NB_LAMBDA { return load(from + point * apart); },
              [&](int i, Vec value) NB_LAMBDA { if (taps[i]) store(taps[i] + k * width + n, value); });
  }
};

template <int R>
void add_winograd_gradient(Program& program, const WeightGradient& op, bool cubes) {
  const Index channels = op.features.channels, each = round_up(ceil_div(channels, ceil_div(channels, 128)), LANES);
  const auto all = std::make_shared<std::vector<WinogradGradient<R>>>();
  for (Index first = 0; first < channels; first += each) {
    WeightGradient some = op;
    some.features.channels = std::min(each, channels - first), some.dy = op.dy.from(first);
    all->emplace_back(winograd_passes<R>(op.image, some.features, op.window, false, cubes)[0], some);
  }
  program.need_scratch(all->front().scratch());
  const Index blocks = all->front().blocks, terms = all->front().terms, columns = all->size();
  const Index slices = std::min(blocks, ceil_div(std::clamp<Index>(blocks / 2, 4, 16), columns));
  const Index cuts = program.threads == 1 || cubes ? 1 : std::min(terms, ceil_div(2 * program.threads, slices * columns));
  const PartialSums partial(program, op, slices, false);
  program.add(slices * columns * cuts, {op.x, op.dy}, partial.spans(), [=](Index task, float* scratch) {
    const Index slice = task / cuts / columns, column = task / cuts % columns, cut = task % cuts;
    const Index first = terms * cut / cuts, last = terms * (cut + 1) / cuts, start = blocks * slice / slices;
    const WinogradGradient<R>& w = (*all)[column];
    for (Index block = start; block < blocks * (slice + 1) / slices; ++block) {
      if (cut == 0 && column == 0) partial.add_to_bias(slice, block == start, block, blocks);
      w.add_block(block, block == start, first, last, scratch);
    }
    if (cubes) w.undo_cubes(scratch);
    for (Index term = first; term < (cubes ? 3 * Index(w.parts.size()) : last); ++term)
      w.store_taps(term, scratch, partial.weights(slice) + column * each, partial.width);
  });
  partial.finish(program);
}
