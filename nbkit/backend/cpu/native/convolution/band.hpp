// A task works on a band: a few whole images, some planes of one, or some rows of a plane. It first
// copies any input that needs padding or widening into scratch, with its zeros, so that the kernel
// checks no bounds and reads from cache. The copy costs a few percent of the arithmetic that follows.
//
// Every image is a volume here. One with two sides has a depth of 1.
struct Images {
  Index count, depth, height, width, channels;
  Index pitch = channels;  // From pixel to pixel. It is larger where these are some groups' channels.

  static Images read(Arguments& a) { return {a.integer(), a.integer(), a.integer(), a.integer(), a.integer()}; }
  Index at(Index n, Index z, Index y, Index x) const { return (((n * depth + z) * height + y) * width + x) * pitch; }
  Index pixels() const { return depth * height * width; }  // Of one image.
};

struct Sliding {
  Index kernel, stride, padding, dilation;

  static Sliding read(Arguments& a) { return {a.integer(), a.integer(), a.integer(), a.integer()}; }
  Index last() const { return (kernel - 1) * dilation - padding; }  // The last tap's offset.
};

struct Window {
  Sliding deep, down, across;

  static Window read(Arguments& a) { return {Sliding::read(a), Sliding::read(a), Sliding::read(a)}; }
  Index taps() const { return deep.kernel * down.kernel * across.kernel; }
  Index tap(Index z, Index y, Index x) const { return (z * down.kernel + y) * across.kernel + x; }
};

// Where windows lie end to end along the depth, makes the planes under each an image of their own.
void split_depth(Images& image, Images& features, Sliding deep) {
  const bool abut = deep.kernel == deep.stride && deep.padding == 0 && deep.last() == deep.stride - 1;
  if (!abut || image.depth != features.depth * deep.stride) return;
  image.count = features.count *= features.depth;
  image.depth = deep.stride, features.depth = 1;
}

// Along one axis, cell i of a grid reads the input from i * step + low to i * step + high.
struct Reach {
  Index cells, step, low, high;

  static Reach of(Sliding s, Index cells) { return {cells, s.stride, -s.padding, s.last()}; }
  Index extent(Index count) const { return (count - 1) * step + high - low + 1; }
};

struct Band {
  Index image, images, plane, planes, row, rows;

  // Calls body(image, plane, row), each counted from the band's first, but for planes from `depth`
  // on and rows from `height` on.
  template <class Body>
  inline __attribute__((always_inline)) void each_row(Index depth, Index height, Body body) const {
    for (Index n = 0; n < images; ++n)
      for (Index p = 0; p < std::min(planes, depth - plane); ++p)
        for (Index r = 0; r < std::min(rows, height - row); ++r) body(n, p, r);
  }
};

class Bands {
 public:
  Bands() = default;

  // Cuts the grid into bands of about `cells` cells.
  Bands(Images input, Reach deep, Reach down, Reach across, Index cells)
      : input_(input), deep_(deep), down_(down), across_(across) {
    auto evenly = [](Index wanted, Index all) { return ceil_div(all, ceil_div(all, std::clamp<Index>(wanted, 1, all))); };
    rows_ = evenly(cells / across.cells, down.cells), per_plane_ = ceil_div(down.cells, rows_);
    planes_ = evenly(cells / (down.cells * across.cells), deep.cells), per_image_ = ceil_div(deep.cells, planes_);
    images_ = std::clamp<Index>(cells / (deep.cells * down.cells * across.cells), 1, input.count);
    row_stride_ = across.extent(across.cells) * input.channels;
    plane_stride_ = down.extent(rows_) * row_stride_;
    image_stride_ = deep.extent(planes_) * plane_stride_;
    if (scratch() > INT32_MAX) throw std::length_error("the images are too wide");
  }

  // The same for the positions of a window, of which `features` has one in each pixel.
  Bands(Images image, Images features, Window window, Index cells)
      : Bands(image, Reach::of(window.deep, features.depth), Reach::of(window.down, features.height),
              Reach::of(window.across, features.width), cells) {}

  Index count() const { return ceil_div(input_.count, images_) * per_image_ * per_plane_; }
  Index scratch() const { return round_up(images_ * image_stride_, 16); }
  Index most_cells() const { return images_ * planes_ * rows_ * across_.cells; }

  Band operator[](Index i) const {
    const Index image = i / per_plane_ / per_image_ * images_;
    const Index plane = i / per_plane_ % per_image_ * planes_, row = i % per_plane_ * rows_;
    return {image, std::min(images_, input_.count - image), plane, std::min(planes_, deep_.cells - plane),
            row, std::min(rows_, down_.cells - row)};
  }

  // Where a cell's reach starts in the copy, and where an input offset lies from there.
  int cell(Index image, Index plane, Index row, Index column) const {
    return int(image * image_stride_ + plane * deep_.step * plane_stride_ + row * down_.step * row_stride_ +
               column * across_.step * input_.channels);
  }
  int offset(Index z, Index y, Index x) const {
    return int((z - deep_.low) * plane_stride_ + (y - down_.low) * row_stride_ + (x - across_.low) * input_.channels);
  }

  // The offset of each of a window's taps, in the weight's order.
  std::vector<int> offsets(Window w) const {
    std::vector<int> found;
    for (Index z = -w.deep.padding; z <= w.deep.last(); z += w.deep.dilation)
      for (Index y = -w.down.padding; y <= w.down.last(); y += w.down.dilation)
        for (Index x = -w.across.padding; x <= w.across.last(); x += w.across.dilation) found.push_back(offset(z, y, x));
    return found;
  }

  // Returns the copy or, where that would be no different, the band in the input itself.
  const float* view(const Band& band, const Span& input, float* scratch) const {
    auto is_whole = [](Reach r, Index size) { return r.low == 0 && r.extent(r.cells) == size; };
    const bool is_plain = input_.pitch == input_.channels && !input.is_bfloat16;
    const bool is_one_stretch = per_plane_ == 1 || deep_.extent(1) == 1;
    if (is_plain && is_one_stretch && is_whole(deep_, input_.depth) && is_whole(down_, input_.height) &&
        is_whole(across_, input_.width))
      return input.data + input_.at(band.image, band.plane * deep_.step, band.row * down_.step, 0);
    copy(band, input, scratch);
    return scratch;
  }

  // Where the input goes on after what a band reads. A thread's next band mostly starts there.
  Index end(const Band& band) const {
    const Index plane = (band.plane + band.planes - 1) * deep_.step + deep_.high;
    const Index rows = (band.row + band.rows - 1) * down_.step + down_.high + 1;
    return input_.at(band.image + band.images - 1, std::clamp<Index>(plane, 0, input_.depth - 1),
                     std::clamp<Index>(rows, 0, input_.height), 0);
  }
  Index advance() const { return images_ * planes_ * deep_.step * rows_ * down_.step * input_.width * input_.pitch; }

  void copy(const Band& band, const Span& input, float* to) const {
    Index c = input_.channels, width = row_stride_ / c;
    Index left = std::clamp<Index>(-across_.low, 0, width);
    Index inside = std::clamp<Index>(input_.width - across_.low - left, 0, width - left);
    for (Index n = 0; n < band.images; ++n)
      for (Index p = 0; p < deep_.extent(band.planes); ++p)
        for (Index r = 0; r < down_.extent(band.rows); ++r) {
          float* row = to + n * image_stride_ + p * plane_stride_ + r * row_stride_;
          const Index z = band.plane * deep_.step + deep_.low + p, y = band.row * down_.step + down_.low + r;
          if (z < 0 || z >= input_.depth || y < 0 || y >= input_.height || inside == 0) {
            zero_floats(row, row_stride_);
            continue;
          }
          zero_floats(row, left * c);
          const Index from = input_.at(band.image + n, z, y, across_.low + left);
          if (input_.pitch == c) copy_floats(row + left * c, input, from, inside * c);
          else
            for (Index x = 0; x < inside; ++x) copy_floats(row + (left + x) * c, input, from + x * input_.pitch, c);
          zero_floats(row + (left + inside) * c, (width - left - inside) * c);
        }
  }

 private:
  Images input_{};
  Reach deep_{}, down_{}, across_{};
  Index images_ = 1, planes_ = 1, rows_ = 1;                    // In a band.
  Index per_image_ = 1, per_plane_ = 1;                         // Bands along the depth, and down.
  Index row_stride_ = 0, plane_stride_ = 0, image_stride_ = 0;  // Within the copy.
};
