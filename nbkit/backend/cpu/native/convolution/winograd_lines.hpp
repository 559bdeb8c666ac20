// The transforms of Winograd's F(4, R), for R = 2 or 3 taps: 4 outputs of a line from 3 + R products.
//
// The points are 0 (only for three taps), A, -A, B, -B and infinity. These A and B lose a fraction
// of the digits that the usual 1 and 2 do.
constexpr int CELL = 4;

template <int R>
struct Lines {
  static constexpr int POINTS = CELL + R - 1, Z = R - 2;  // Z is also where the point A is.
  static constexpr float A = 0.625f, B = 1.5f, AA = A * A, BB = B * B;
  // One over the product of a point's distances to the other finite ones.
  static constexpr float OF_0 = 1 / (AA * BB), OF_A = 1 / (2 * (Z ? AA : A) * (AA - BB));
  static constexpr float OF_B = 1 / (2 * (Z ? BB : B) * (BB - AA));

#define NB_LINE(name, from, to)                     \
  struct name {                                     \
    static constexpr int FROM = from, TO = to;      \
    NB_INLINE void apply(const Vec* v, Vec* out)

  NB_LINE(Input, POINTS, POINTS) {
    if constexpr (Z) out[0] = v[4] + AA * BB * v[0] - (AA + BB) * v[2];
    v += Z, out += Z;
    const Vec a = v[3] - BB * v[1], a_odd = v[2] - BB * v[0];
    const Vec b = v[3] - AA * v[1], b_odd = v[2] - AA * v[0];
    out[0] = a + A * a_odd, out[1] = a - A * a_odd, out[2] = b + B * b_odd, out[3] = b - B * b_odd;
    out[4] = v[4] + AA * BB * v[0] - (AA + BB) * v[2];
  }};

  NB_LINE(Output, POINTS, CELL) {
    const Vec* p = v + Z;
    const Vec a = p[0] + p[1], a_odd = p[0] - p[1], b = p[2] + p[3], b_odd = p[2] - p[3];
    out[0] = Z ? v[0] + a + b : a + b;
    out[1] = A * a_odd + B * b_odd;
    out[2] = AA * a + BB * b;
    out[3] = p[4] + AA * A * a_odd + BB * B * b_odd;
  }};

  NB_LINE(Kernel, R, POINTS) {
    if constexpr (Z) out[0] = OF_0 * v[0];
    out += Z;
    const Vec last = v[R - 1];
    const Vec a = OF_A * (Z ? v[0] + AA * last : v[0]), a_odd = OF_A * A * v[1];
    const Vec b = OF_B * (Z ? v[0] + BB * last : v[0]), b_odd = OF_B * B * v[1];
    out[0] = a + a_odd, out[1] = Z ? a - a_odd : a_odd - a;
    out[2] = b + b_odd, out[3] = Z ? b - b_odd : b_odd - b;
    out[4] = last;
  }};

  // The transposes of those two, for gradients.
  NB_LINE(OutputBack, CELL, POINTS) {
    if constexpr (Z) out[0] = v[0];
    out += Z;
    const Vec a = v[0] + AA * v[2], a_odd = v[1] + AA * v[3];
    const Vec b = v[0] + BB * v[2], b_odd = v[1] + BB * v[3];
    out[0] = a + A * a_odd, out[1] = a - A * a_odd, out[2] = b + B * b_odd, out[3] = b - B * b_odd;
    out[4] = v[3];
  }};

  NB_LINE(KernelBack, POINTS, R) {
    const Vec* p = v + Z;
    const Vec a = Z ? p[0] + p[1] : p[0] - p[1], a_odd = Z ? p[0] - p[1] : p[0] + p[1];
    const Vec b = Z ? p[2] + p[3] : p[2] - p[3], b_odd = Z ? p[2] - p[3] : p[2] + p[3];
    out[0] = OF_A * a + OF_B * b;
    out[1] = OF_A * A * a_odd + OF_B * B * b_odd;
    if constexpr (Z) out[0] += OF_0 * v[0], out[2] = OF_A * AA * a + OF_B * BB * b;
    out[R - 1] += p[4];
  }};
#undef NB_LINE
};

// Transforms a square down and then across. `get(i)` and `put(i, value)` count row by row.
// With the outer loops unrolled too, compilers start every load at once and run out of registers.
template <class Line, class Get, class Put>
NB_INLINE void both_ways(Get get, Put put) {
  constexpr int FROM = Line::FROM, TO = Line::TO;
  Vec half[TO * FROM];
#pragma GCC unroll 1
  for (int j = 0; j < FROM; ++j) {
    Vec from[FROM], to[TO];
#pragma GCC unroll 6
    for (int i = 0; i < FROM; ++i) from[i] = get(i * FROM + j);
    Line::apply(from, to);
#pragma GCC unroll 6
    for (int i = 0; i < TO; ++i) half[i * FROM + j] = to[i];
  }
#pragma GCC unroll 1
  for (int i = 0; i < TO; ++i) {
    Vec to[TO];
    Line::apply(half + i * FROM, to);
#pragma GCC unroll 6
    for (int j = 0; j < TO; ++j) put(i * TO + j, to[j]);
  }
}

// Transforms `width` lines that lie side by side. Their elements are a pitch apart.
template <class Line>
NB_INLINE void one_way(const float* from, Index from_pitch, float* to, Index to_pitch, Index width) {
  for (Index c = 0; c < width; c += LANES) {
    Vec given[Line::FROM], found[Line::TO];
#pragma GCC unroll 6
    for (int i = 0; i < Line::FROM; ++i) given[i] = load(from + i * from_pitch + c);
    Line::apply(given, found);
#pragma GCC unroll 6
    for (int i = 0; i < Line::TO; ++i) store(to + i * to_pitch + c, found[i]);
  }
}

// Along the depth, where the method serves only three taps.
using Deep = Lines<3>;

// The factor of each tap in each point of the kernel's transform.
struct DeepFactors {
  float of[Deep::POINTS][3];

  DeepFactors() {
    Vec taps[3] = {}, points[Deep::POINTS];
    for (int tap = 0; tap < 3; ++tap) taps[tap][tap] = 1.f;
    Deep::Kernel::apply(taps, points);
    for (int point = 0; point < Deep::POINTS; ++point)
      for (int tap = 0; tap < 3; ++tap) of[point][tap] = points[point][tap];
  }
};
