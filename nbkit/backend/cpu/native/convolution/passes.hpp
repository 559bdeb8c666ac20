// Turns a convolution, plain or transposed, into passes of the matrix kernel.
//
// A pass walks a grid of cells. Each cell gives a block of output pixels from the input at fixed
// offsets. Normally a block is one pixel; a transposed convolution then has a pass for each
// phase of its stride, and multiplies no zeros. With few output channels most SIMD lanes would
// idle, so several pixels of a plane share a register instead, at the price of some zero weights.

// One axis of a pass: cell i gives outputs [first + i * out_step, +block).
struct Axis {
  Index first, block, out_step, in_step, cells;
  std::vector<Index> offsets;  // Of the inputs that a cell reads, from i * in_step.
  std::vector<int> taps;       // [offset][place in block]: the kernel position, or -1.
};

Axis make_axis(Sliding s, bool transposed, Index size, Index first, Index block) {
  Axis axis{first, block, block, block * s.stride, 0, {}, {}};
  if (transposed) {
    axis.out_step = std::max(block, s.stride);
    axis.in_step = axis.out_step / s.stride;
  }
  axis.cells = ceil_div(size - first, axis.out_step);
  struct Use { Index offset, place, tap; };
  std::vector<Use> uses;
  for (Index place = 0; place < block; ++place)
    for (Index tap = 0; tap < s.kernel; ++tap) {
      Index shift = tap * s.dilation - s.padding, out = first + place;
      if (!transposed) uses.push_back({out * s.stride + shift, place, tap});
      else if ((out - shift) % s.stride == 0) uses.push_back({(out - shift) / s.stride, place, tap});
    }
  for (Use use : uses) axis.offsets.push_back(use.offset);
  std::vector<Index>& offsets = axis.offsets;
  std::sort(offsets.begin(), offsets.end());
  offsets.erase(std::unique(offsets.begin(), offsets.end()), offsets.end());
  axis.taps.assign(offsets.size() * block, -1);
  for (Use use : uses) {
    Index i = std::lower_bound(offsets.begin(), offsets.end(), use.offset) - offsets.begin();
    axis.taps[i * block + use.place] = int(use.tap);
  }
  return axis;
}

// Axes that between them give every output once.
using Cover = std::vector<Axis>;

// The cover whose blocks are single pixels.
Cover plain_cover(Sliding s, bool transposed, Index size) {
  Cover cover;
  for (Index phase = 0; phase < std::min(transposed ? s.stride : 1, size); ++phase)
    cover.push_back(make_axis(s, transposed, size, phase, 1));
  return cover;
}

std::vector<Cover> covers(Sliding s, bool transposed, Index size, Index largest_block) {
  Index unit = transposed ? s.stride : 1;
  std::vector<Cover> found = {plain_cover(s, transposed, size)};
  for (Index block = std::max<Index>(unit, 2); block <= largest_block; block += unit)
    for (Index shift = 0; shift < unit; ++shift)
      found.push_back({make_axis(s, transposed, size, -shift, block)});
  return found;
}

template <class Body>
void each_pass(const Cover& deep, const Cover& down, const Cover& across, Body body) {
  for (const Axis& z : deep)
    for (const Axis& y : down)
      for (const Axis& x : across) body(z, y, x);
}

struct Covers {
  Cover deep, down, across;
  double cost;  // For one image, in multiply-adds of registers.
};

Covers choose_covers(Window window, bool transposed, Images in, Images out) {
  const bool may_share = out.channels % LANES && out.pitch == out.channels;
  const Index largest = may_share ? 2 * LANES / out.channels : 1;
  std::vector<Cover> downs = covers(window.down, transposed, out.height, largest);
  std::vector<Cover> acrosses = covers(window.across, transposed, out.width, largest);
  const Cover deep = plain_cover(window.deep, transposed, out.depth);
  Covers best{{}, {}, {}, INFINITY};
  for (const Cover& down : downs)
    for (const Cover& across : acrosses) {
      Index block = down[0].block * across[0].block;
      if (block > std::max<Index>(largest, 1)) continue;
      Index vecs = ceil_div(block * out.channels, LANES);
      double cost = 0;  // A lone register waits on loads; a store costs about 8.
      each_pass(deep, down, across, [&](const Axis& z, const Axis& y, const Axis& x) {
        double terms = double(z.offsets.size() * y.offsets.size() * x.offsets.size() * in.channels);
        cost += z.cells * y.cells * x.cells * (terms * std::max<double>(vecs, 1.3) + 8 * y.block);
      });
      if (cost < best.cost) best = {deep, down, across, cost};
    }
  return best;
}

Reach reach_of(const Cover& cover) {
  Reach reach{0, cover[0].in_step, INT32_MAX, INT32_MIN};
  for (const Axis& axis : cover) {
    reach.cells = std::max(reach.cells, axis.cells);
    for (Index offset : axis.offsets)
      reach.low = std::min(reach.low, offset), reach.high = std::max(reach.high, offset);
  }
  if (reach.low > reach.high) reach.low = reach.high = 0;
  return reach;
}
