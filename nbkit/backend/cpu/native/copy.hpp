// A strided copy. The two innermost axes are plain loops; tasks share out the rest.
void build_copy(Program& program, Arguments a) {
  struct Stride { Index size, from, to; };
  Span x = a.span(), out = a.span();
  Index rank = a.integer();
  const float* source = x.data + a.integer();
  float* target = out.data + a.integer();
  const bool add = a.integer();
  std::vector<Stride> axes;
  for (Index i = 0; i < rank; ++i) {
    Stride axis{a.integer(), a.integer(), a.integer()};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().from == axis.size * axis.from &&
        axes.back().to == axis.size * axis.to) {  // It continues the axis before it.
      axis.size *= axes.back().size;
      axes.pop_back();
    }
    axes.push_back(axis);
  }
  while (axes.size() < 2) axes.insert(axes.begin(), {1, 0, 0});
  // A short innermost loop is mostly overhead: where a longer one is near, that goes innermost.
  if (axes.back().size < 8 && axes[axes.size() - 2].size > axes.back().size)
    std::swap(axes.back(), axes[axes.size() - 2]);
  const Stride inner = axes.back(), middle = axes[axes.size() - 2];
  axes.resize(axes.size() - 2);
  Index blocks = 1;
  for (Stride axis : axes) blocks *= axis.size;
  const Index chunk = ceil_div(CHUNK, inner.size * middle.size);

  program.add(ceil_div(blocks, chunk), {x}, {out}, [=](Index task, float*) {
    for (Index block = task * chunk; block < std::min(blocks, (task + 1) * chunk); ++block) {
      const float* from = source;
      float* to = target;
      Index rest = block;
      for (auto axis = axes.rbegin(); axis != axes.rend(); rest /= axis->size, ++axis)
        from += rest % axis->size * axis->from, to += rest % axis->size * axis->to;
      for (Index j = 0; j < middle.size; ++j, from += middle.from, to += middle.to)
        if (add)
          for (Index i = 0; i < inner.size; ++i) to[i * inner.to] += from[i * inner.from];
        else if (inner.from == 1 && inner.to == 1) copy_floats(to, from, inner.size);
        else
          for (Index i = 0; i < inner.size; ++i) to[i * inner.to] = from[i * inner.from];
    }
  });
}
