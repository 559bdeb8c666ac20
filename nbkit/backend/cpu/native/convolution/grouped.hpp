// Chooses the kernel for a convolution or its weight's gradient, by its groups.
//
// Groups of several channels go to the dense kernel, a bundle at a time. A bundle is as many groups
// as fill a register, with a block-diagonal weight: multiplying zeros costs less than idle lanes.
struct Bundle {
  Index first, count;      // In groups.
  Index rows, columns;     // The image channels and the feature channels of one group.
  Index taps, features;    // Of the whole weight.

  Index size() const { return taps * count * rows * count * columns; }

  // Calls body(place in the whole weight, place in the bundle's) for each run of `columns` weights.
  template <class Body>
  void each(Body body) const {
    for (Index tap = 0; tap < taps; ++tap)
      for (Index group = 0; group < count; ++group)
        for (Index row = 0; row < rows; ++row)
          body((tap * rows + row) * features + (first + group) * columns,
               (((tap * count + group) * rows + row) * count + group) * columns);
  }

  // Narrows images to the bundle's channels, of which a group has `each`, and returns the first.
  Index narrow(Images& images, Index each) const {
    images.channels = count * each;
    return first * each;
  }
};

std::vector<Bundle> bundles_of(Images image, Images features, Window window, Index groups) {
  const Index rows = image.channels / groups, columns = features.channels / groups;
  const Index together = std::max<Index>(LANES / std::max(rows, columns), 1);
  std::vector<Bundle> bundles;
  for (Index first = 0; first < groups; first += together)
    bundles.push_back({first, std::min(together, groups - first), rows, columns, window.taps(), features.channels});
  return bundles;
}

// Leaves out the kernel's first and last planes where they meet only padding, as in a thin volume.
// Returns the part of the weight that is left.
Span trim_depth(Images image, Images features, Window& window, Span weight) {
  Sliding& deep = window.deep;
  const Index plane = weight.size / deep.kernel;
  for (; deep.kernel > 1 && (features.depth - 1) * deep.stride < deep.padding; --deep.kernel)
    deep.padding -= deep.dilation, weight = weight.from(plane);
  for (; deep.kernel > 1 && deep.last() >= image.depth; --deep.kernel) weight.size -= plane;
  return weight;
}

void build_convolve(Program& program, Arguments a) {
  Convolve op = Convolve::read(a);
  Images &image = op.transposed ? op.out : op.in, &features = op.transposed ? op.in : op.out;
  op.weight = trim_depth(image, features, op.window, op.weight);
  split_depth(image, features, op.window.deep);
  if (is_matrix_product(op.in, op.out, op.window, op.groups)) return add_pointwise(program, op);
  if (op.groups == 1) return add_convolution(program, op);
  if (op.groups == op.in.channels && op.groups == op.out.channels) return add_depthwise(program, op);
  for (const Bundle& bundle : bundles_of(image, features, op.window, op.groups)) {
    Convolve part = op;
    part.x = op.x.from(bundle.narrow(part.in, op.in.channels / op.groups));
    const Index first = bundle.narrow(part.out, op.out.channels / op.groups);
    part.bias = op.bias.from(first), part.gates = op.gates.from(first), part.y = op.y.from(first);
    part.weight = program.allocate(bundle.size());
    program.add(1, {op.weight}, {part.weight}, [=](Index, float*) {
      bundle.each([&](Index whole, Index own) {
        copy_floats(part.weight.data + own, op.weight, whole, bundle.columns);
      });
    });
    add_convolution(program, part);
  }
}

void build_weight_gradient(Program& program, Arguments a) {
  WeightGradient op = WeightGradient::read(a);
  const Span all = op.out;
  op.out = trim_depth(op.image, op.features, op.window, all);
  program.add(op.out.size < all.size, {}, {all}, [all](Index, float*) { zero_floats(all.data, all.size); });
  split_depth(op.image, op.features, op.window.deep);
  if (is_matrix_product(op.image, op.features, op.window, op.groups)) return add_pointwise_gradient(program, op);
  if (op.groups == 1) return add_weight_gradient(program, op);
  if (op.groups == op.image.channels && op.groups == op.features.channels) return add_depthwise_gradient(program, op);
  for (const Bundle& bundle : bundles_of(op.image, op.features, op.window, op.groups)) {
    WeightGradient part = op;
    part.x = op.x.from(bundle.narrow(part.image, bundle.rows));
    part.dy = op.dy.from(bundle.narrow(part.features, bundle.columns));
    part.out = program.allocate(bundle.size());
    add_weight_gradient(program, part);
    program.add(1, {part.out}, {op.out}, [=](Index, float*) {
      bundle.each([&](Index whole, Index own) {
        copy_floats(op.out.data + whole, part.out.data + own, bundle.columns);
      });
    });
  }
}
