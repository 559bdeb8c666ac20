// The direct gradient of a convolution's weight. Threads share out slices of the pixels and, within
// one, rows of the result.
struct Correlation {
  Images image, features;
  Span x, dy;
  Bands bands;
  std::vector<int> rows, steps;
  std::vector<Panel> panels;
  Index width;  // The feature channels, rounded up to whole registers.

  Index scratch() const { return bands.scratch() + bands.most_cells() * width; }

  void add_band(Index index, bool first_band, Index first, Index last, float* out,
                float* scratch) const {
    const Band band = bands[index];
    const Index pixels = band.images * band.planes * band.rows * features.width, c = features.pitch;
    const float* inputs = bands.view(band, x, scratch);
    const Index b = features.at(band.image, band.plane, band.row, 0);
    const Index turns = panels.size() * ceil_div(last - first, MOST_ROWS);
    Prefetcher next_inputs(x, bands.end(band), bands.advance(), turns), next_slopes(dy, b + pixels * c, pixels * c, turns);
    for (Panel panel : panels) {
      const Span slopes = dy.from(b + panel.first);
      Product product{inputs, steps.data(), int(pixels), slopes.data, c};
      if (panels.size() > 1 || width != c || width != features.channels || dy.is_bfloat16) {
        float* copy = scratch + bands.scratch();  // Contiguous floats, in whole registers.
        for (int n = 0; n < panel.width(); n += LANES) {
          const int count = int(std::min<Index>(LANES, features.channels - panel.first - n));
          for (Index p = 0; p < pixels; ++p) store(copy + p * panel.width() + n, load_some(slopes, p * c + n, count));
        }
        product.b = copy, product.b_stride = panel.width();
      }
      for (Index row = first; row < last;) {
        const int count = next_rows(last - row, panel.vecs);
        float* sums = out + row * width + panel.first;
        next_inputs.turn(), next_slopes.turn();
        pick_tile(count, panel.vecs)(product, rows.data() + row, first_band ? ZEROS : sums,
                                     first_band ? 0 : width, sums, width);
        row += count;
      }
    }
  }
};

void add_weight_gradient(Program& program, const WeightGradient& op) {
  auto c = std::make_shared<Correlation>();
  Images image = op.image, features = op.features;
  Window window = op.window;
  Span x = op.x, dy = op.dy;
  // At stride 1 the two sides can trade places, which mirrors the kernel and transposes each tap.
  // That pays when few feature channels would leave most lanes idle.
  auto cost = [](Images rows, Images columns) {
    double vecs = std::max<double>(ceil_div(columns.channels, LANES), 1.3);
    return vecs * rows.channels * columns.depth * columns.height * columns.width;
  };
  const bool is_dense = window.deep.stride * window.down.stride * window.across.stride == 1;
  const bool traded = is_dense && cost(features, image) < 0.85 * cost(image, features);
  const double direct = image.count * op.window.taps() * (traded ? cost(features, image) : cost(image, features));
  if (const auto [taps, cubes] = choose_winograd(image, features, op.window, false, direct); taps)
    return taps == 2 ? add_winograd_gradient<2>(program, op, cubes) : add_winograd_gradient<3>(program, op, cubes);
  if (traded) {
    std::swap(image, features), std::swap(x, dy);
    for (Sliding* s : {&window.deep, &window.down, &window.across}) s->padding = s->last();
  }
  c->image = image, c->features = features;
  c->x = x, c->dy = dy;
  c->width = round_up(features.channels, LANES);
  c->panels = cut_panels(features.channels);

  // A band's share of a panel stays in the first-level cache while the rows go by.
  c->bands = Bands(image, features, window, std::min<Index>(256, 4096 / c->panels.back().width()));
  program.need_scratch(c->scratch());
  for (int offset : c->bands.offsets(window))
    for (int k = 0; k < image.channels; ++k) c->rows.push_back(offset + k);
  c->bands[0].each_row(features.depth, features.height, [&](Index n, Index p, Index r) {  // No band is larger.
    for (Index i = 0; i < features.width; ++i) c->steps.push_back(c->bands.cell(n, p, r, i));
  });

  // A slice must earn the memory traffic of its partial result.
  const Index rows = c->rows.size(), size = rows * c->width, bands = c->bands.count();
  const Index pixels = features.count * features.pixels();
  const Index slices = std::clamp<Index>(pixels / (size > 8192 ? 2048 : 512), 1, std::min<Index>(bands, 32));
  const Index wanted = program.threads == 1 ? 1 : ceil_div(2 * program.threads, slices);
  const Index cuts = std::min(wanted, ceil_div(rows, 24));
  const PartialSums partial(program, op, slices, traded);
  program.add(slices * cuts, {x, dy}, partial.spans(), [=](Index task, float* scratch) {
    Index slice = task / cuts, cut = task % cuts, first = bands * slice / slices;
    for (Index band = first; band < bands * (slice + 1) / slices; ++band) {
      c->add_band(band, band == first, rows * cut / cuts, rows * (cut + 1) / cuts, partial.weights(slice), scratch);
      if (cut == 0) partial.add_to_bias(slice, band == first, band, bands);
    }
  });
  partial.finish(program);
}
