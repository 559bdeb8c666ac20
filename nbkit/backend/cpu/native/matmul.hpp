// A stack of matrix products. A task takes some rows of one, and packs each panel that they meet.
void build_matmul(Program& program, Arguments a) {
  constexpr Index ROWS = 96;
  const Index count = a.integer(), height = a.integer(), depth = a.integer(), columns = a.integer();
  const Span left = a.span(), right = a.span(), out = a.span();
  if (MOST_ROWS * depth > INT32_MAX) throw std::length_error("the matrices are too wide");
  std::vector<int> steps, rows;
  for (int k = 0; k < depth; ++k) steps.push_back(k);
  for (int m = 0; m < MOST_ROWS; ++m) rows.push_back(int(m * depth));
  const std::vector<Panel> panels = cut_panels(columns);
  const Index cuts = ceil_div(height, ROWS);
  program.need_scratch(depth * MOST_VECS * LANES);
  program.add(count * cuts, {left, right}, {out}, [=](Index task, float* packed) {
    alignas(64) float sums[MOST_ROWS * MOST_VECS * LANES];
    const Index matrix = task / cuts, first = task % cuts * ROWS, last = std::min(height, first + ROWS);
    for (Panel panel : panels) {
      const Index width = panel.width(), filled = std::min(width, columns - panel.first);
      for (Index k = 0; k < depth; ++k) {
        store(packed + (k + 1) * width - LANES, Vec{});
        copy_floats(packed + k * width, right.data + (matrix * depth + k) * columns + panel.first, filled);
      }
      for (Index row = matrix * height + first, end = matrix * height + last; row < end;) {
        const int taken = next_rows(end - row, panel.vecs);
        const Product product{left.data + row * depth, steps.data(), int(depth), packed, width};
        pick_tile(taken, panel.vecs)(product, rows.data(), ZEROS, 0, sums, width);
        for (int m = 0; m < taken; ++m, ++row) copy_floats(out.data + row * columns + panel.first, sums + m * width, filled);
      }
    }
  });
}
