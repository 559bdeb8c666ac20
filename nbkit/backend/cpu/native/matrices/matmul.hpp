// Matrix products: `Matmul`, and dense layers and 1x1 convolutions with their gradients.
//
// A task computes a block of the result, a chunk of the depth at a time. It packs the chunk of the
// right factor, which then stays in the second-level cache while the left factor's rows go by.

// The baseline build spells pairs out. No run uses that, but it tests their packing on any machine.
bool multiplies_pairs() { return LANES == 16 ? nbkit_has_quick_pairs() : LANES == 4; }

class MatrixProduct {
 public:
  // `left` and `right` are the first of so many products, of at most that depth.
  MatrixProduct(Program& program, Matrix left, Matrix right, Index rows, Index depth, Index columns, Index products)
      : rows_(rows), columns_(columns), panels_(cut_panels(columns)) {
    unit_ = left.span.is_bfloat16 && depth % 2 == 0 && multiplies_pairs() ? 2 : 1;
    const bool is_whole = left.span.item_size() * unit_ == 4;
    packs_left_ = !is_whole || (left.column_step != 1 && (unit_ == 2 || left.column_step > 64));
    packs_right_ = right.span.is_bfloat16 || right.column_step != 1 || right.row_step > 64 || columns % LANES;
    const Index words = depth / unit_, longest = left.column_step != 1 ? 96 : packs_left_ ? 256 : 2048;
    chunk_ = ceil_div(words, ceil_div(words, longest));
    if (MOST_ROWS * left.row_step > INT32_MAX) throw std::length_error("the matrices are too wide");

    const Index panels = panels_.size(), widest = panels_.back().width();
    const Index wanted = program.threads == 1 ? 1 : ceil_div(4 * program.threads, products);
    across_ = ceil_div(panels, std::clamp<Index>(PACKED / (chunk_ * widest), 1, 1024 / widest));
    const Index tallest = chunk_ < words ? 384 : std::max<Index>(2048, 64 * widest);
    down_ = std::max(ceil_div(rows, tallest), std::min(ceil_div(wanted, across_), ceil_div(rows, 2 * STRIP)));
    across_ = std::max(across_, std::min(ceil_div(wanted, down_), panels));
    height_ = round_up(ceil_div(rows, down_), STRIP), down_ = ceil_div(rows, height_);
    width_ = ceil_div(panels, across_) * widest, pitch_ = odd_lines(width_);
    program.need_scratch(chunk_ * width_ + STRIP * odd_lines(chunk_) + (chunk_ < words ? height_ : MOST_ROWS) * pitch_);
  }

  Index blocks() const { return down_ * across_; }

  // What happens to the sums: they start at `bias` if there is one, and their rows are `pitch` apart.
  struct Result {
    Finish finish;
    Index pitch;
    const float* bias = nullptr;
  };

  // Computes a block, and calls `each_chunk` with the number of each and their count.
  template <class Callback>
  void run(Index block, Matrix left, Matrix right, Index depth, const Result& result, float* scratch,
           Callback each_chunk) const {
    const Index cut = block % across_, top = block / across_ * height_, rows = std::min(height_, rows_ - top);
    const Panel *first = &panels_[panels_.size() * cut / across_], *last = panels_.data() + panels_.size() * (cut + 1) / across_;
    const Index start = first->first, columns = std::min<Index>(last[-1].first + last[-1].width(), columns_) - start;
    const Index step = chunk_ * unit_, chunks = ceil_div(depth, step);
    Block b{first, last, start, columns, top * result.pitch + start, scratch + chunk_ * width_ + STRIP * odd_lines(chunk_)};
    left = left.from(top, 0), right = right.from(0, start);
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      const Index k = chunk * step, count = std::min(step, depth - k), next = std::min(step, depth - k - count);
      b.is_first = chunk == 0, b.is_last = next == 0, b.words = count / unit_;
      for (const Panel* panel = first; packs_right_ && panel != last; ++panel) {
        const Index at = panel->first - start;
        pack(right.from(k, at), scratch + at * b.words, panel->width(), count, std::min<Index>(panel->width(), columns - at));
      }
      each_chunk(chunk, chunks);
      for (Index row = 0; row < rows; row += STRIP) {
        const Index height = std::min(STRIP, rows - row), below = std::min(STRIP, rows - row - height);
        PrefetchQueue ahead;
        if (below) left.from(row + height, k).queue(ahead, below, count);
        else if (next) left.from(0, k + count).queue(ahead, std::min(STRIP, rows), next);
        const Index from = next * row / rows, to = next * (row + height) / rows;
        right.from(k + count + from, 0).queue(ahead, to - from, columns);
        for (const Span& span : {result.finish.y, result.finish.addend, result.finish.gates})
          if (span.data && b.is_last) Matrix{span.from(b.origin), result.pitch, 1}.from(row + height, 0).queue(ahead, below, columns);
        strip(b, left.from(row, k), right.from(k, 0), row, height, result, scratch, ahead);
      }
    }
  }

 private:
  static constexpr Index PACKED = 98304;  // Floats of the right factor.
  static constexpr Index STRIP = 48;      // Rows of the left one.

  struct Block {
    const Panel *first, *last;
    Index start, columns, origin;  // Its first column, their count, and its place in the result.
    float* sums;
    bool is_first = true, is_last = true;  // Of the chunk.
    Index words = 0;
  };

  void pack(const Matrix& matrix, float* to, Index pitch, Index depth, Index columns) const {
    if (unit_ == 2) matrix.copy_pairs(to, pitch, depth, columns);
    else matrix.copy(to, pitch, depth, columns);
  }

  void strip(const Block& b, const Matrix& left, const Matrix& right, Index top, Index height, const Result& result,
             float* scratch, PrefetchQueue& ahead) const {
    const float* a = left.span.data;
    Index down = left.row_step / unit_, across = left.column_step;
    if (float* packed = scratch + chunk_ * width_; packs_left_) {
      if (a = packed; across == 1 && unit_ == 1) left.copy(packed, down = odd_lines(chunk_), height, b.words);
      else pack(left.transposed(), packed, across = STRIP, b.words * unit_, height), down = 1;
    }
    int rows[MOST_ROWS];
    for (int m = 0; m < MOST_ROWS; ++m) rows[m] = int(m * down);

    const Finish finish = result.finish;
    const bool is_direct = finish.is_plain() && b.columns % LANES == 0;
    const int vecs = panels_.back().vecs;  // No panel is wider.
    alignas(64) float biases[1024 + LANES];
    if (result.bias && b.is_first) copy_floats(biases, result.bias + b.start, b.columns);
    ahead.spread_over((b.last - b.first) * ceil_div(height, rows_for(vecs)));
    for (Index row = 0; row < height;) {
      const int count = next_rows(height - row, vecs);
      const Index at = b.origin + (top + row) * result.pitch, pitch = is_direct ? result.pitch : pitch_;
      float* sums = is_direct ? finish.y.data + at : b.sums + (b.is_first && b.is_last ? 0 : (top + row) * pitch);
      for (const Panel* panel = b.first; panel != b.last; ++panel) {
        const Index n = panel->first - b.start;
        Product product{a + row * down, nullptr, int(b.words), scratch + n * b.words, panel->width(), across};
        if (!packs_right_) product.b = right.span.data + n, product.b_stride = right.row_step;
        const float* start = !b.is_first ? sums + n : result.bias ? biases + n : ZEROS;
        ahead.fetch_some();
        (unit_ == 2 ? pick_tile<PAIRS>(count, panel->vecs) : pick_tile<STRIDED>(count, panel->vecs))(
            product, rows, start, b.is_first ? 0 : pitch, sums + n, pitch);
      }
      if (b.is_last && !is_direct)
        with_constant<ANY>(finish.ending(), [&](auto ending) {
          for (int m = 0; m < count; ++m) finish.write<ending>(at + m * result.pitch, sums + m * pitch, int(b.columns));
        });
      row += count;
    }
  }

  Index rows_, columns_;
  std::vector<Panel> panels_;
  Index unit_;   // The elements of the depth in a word of four bytes.
  bool packs_left_, packs_right_;  // A narrow factor is read where it is.
  Index chunk_;  // In words.
  Index down_, across_, height_, width_, pitch_;  // The blocks, their size, and the pitch of their sums.
};

void build_matmul(Program& program, Arguments a) {
  const Index count = a.integer(), rows = a.integer(), depth = a.integer(), columns = a.integer();
  const Matrix left{a.span(), depth, 1}, right{a.span(), columns, 1};
  const Span out = a.span();
  const MatrixProduct product(program, left, right, rows, depth, columns, count);
  program.add(count * product.blocks(), {left.span, right.span}, {out}, [=](Index task, float* scratch) {
    const Index n = task / product.blocks();
    product.run(task % product.blocks(), left.from(n * rows, 0), right.from(n * depth, 0), depth,
                {Finish::plain(out.from(n * rows * columns)), columns}, scratch, [](Index, Index) {});
  });
}

// With fewer channels than lanes, the convolution kernels have ways to fill them.
bool is_matrix_product(Images a, Images b, Window window, Index groups) {
  auto is_plain = [](Sliding s) { return s.kernel == 1 && s.stride == 1 && s.padding == 0; };
  return groups == 1 && is_plain(window.deep) && is_plain(window.down) && is_plain(window.across) &&
         std::min(a.channels, b.channels) >= LANES;
}

void add_pointwise(Program& program, const Convolve& op) {
  const Index depth = op.in.channels, columns = op.out.channels;
  const Matrix left{op.x, depth, 1}, right = op.transposed ? Matrix{op.weight, 1, depth} : Matrix{op.weight, columns, 1};
  const MatrixProduct product(program, left, right, op.x.size / depth, depth, columns, 1);
  program.add(product.blocks(), {op.x, op.weight, op.bias, op.addend, op.gates}, {op.y}, [=](Index task, float* scratch) {
    product.run(task, left, right, depth, {op.finish(), columns, op.bias.data}, scratch, [](Index, Index) {});
  });
}

void add_pointwise_gradient(Program& program, const WeightGradient& op) {
  const Index rows = op.image.channels, columns = op.features.channels, pixels = op.x.size / rows;
  const Matrix left{op.x, 1, rows}, right{op.dy, columns, 1};
  // A slice must earn the memory traffic of its partial result. All are even, or all but the last odd.
  const Index wanted = std::clamp<Index>(std::min(pixels / 1024, (1 << 18) / (rows * columns)), 1, 32);
  const Index depth = round_up(ceil_div(pixels, wanted), 2) - pixels % 2, slices = ceil_div(pixels, depth);
  const MatrixProduct product(program, left, right, rows, depth, columns, slices);
  const PartialSums partial(program, op, slices, false);
  program.add(slices * product.blocks(), {op.x, op.dy}, partial.spans(), [=](Index task, float* scratch) {
    const Index slice = task / product.blocks(), block = task % product.blocks(), first = slice * depth;
    product.run(block, left.from(0, first), right.from(first, 0), std::min(depth, pixels - first),
                {Finish::plain({partial.weights(slice)}), partial.width}, scratch, [&](Index chunk, Index chunks) {
                  if (block == 0) partial.add_to_bias(slice, chunk == 0, slice * chunks + chunk, slices * chunks);
                });
  });
  partial.finish(program);
}
