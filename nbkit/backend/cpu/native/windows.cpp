// Cuts windows out of images for the loader, turned and converted to float in one pass.
#include "program.hpp"

namespace nbkit {
namespace {

// One row of the table that windows.py fills. Strides are in bytes, and may be negative.
struct Window {
  Index address, down, across, item_size;
};

template <class T>
void convert(float* __restrict to, const T* __restrict from, Index count, float full) {
  // 1 / 255 in two parts gives every byte exactly what the slower division would.
  constexpr float HIGH = 257.f / 65536, LOW = float(1.0 / 255 - 257.0 / 65536);
  for (Index i = 0; i < count; ++i) {
    const float value = from[i];
    to[i] = sizeof(T) == 1 ? value * HIGH + value * LOW : sizeof(T) == 2 ? value / full : value;
  }
}

// A turned window is first gathered in its own type, many lines at a time, so that the conversion
// runs over contiguous values, and long after they were stored.
template <class T, int CHANNELS>
void cut(float* out, const Window& window, Index height, Index width, Index channels, float full) {
  constexpr Index ROOM = 8192 / sizeof(T);
  const Index c = CHANNELS ? CHANNELS : channels, across = window.across, line = width * c;
  // Three values move faster as four. The fourth is in the image, except at a line's ends.
  const Index wide = CHANNELS == 3 ? 4 : c;
  T gathered[ROOM];
  for (Index y = 0, held = 0; y < height; ++y, out += line) {
    const char* from = reinterpret_cast<const char*>(window.address) + y * window.down;
    if (across == c * Index(sizeof(T))) {
      convert(out, reinterpret_cast<const T*>(from), line, full);
    } else if (line > ROOM) {
      for (Index x = 0; x < width; ++x)
        convert(out + x * c, reinterpret_cast<const T*>(from + x * across), c, full);
    } else {
      T* to = gathered + held;
      std::memcpy(to, from, c * sizeof(T));
#pragma GCC unroll 8
      for (Index x = 1; x < width - 1; ++x) std::memcpy(to + x * c, from + x * across, wide * sizeof(T));
      std::memcpy(to + line - c, from + (width - 1) * across, c * sizeof(T));
      held += line;
      if (held + line > ROOM || y == height - 1) convert(out + line - held, gathered, held, full), held = 0;
    }
  }
}

template <class T>
void cut(float* out, const Window& window, Index height, Index width, Index channels, float full) {
  if (channels == 1) cut<T, 1>(out, window, height, width, channels, full);
  else if (channels == 3) cut<T, 3>(out, window, height, width, channels, full);
  else cut<T, 0>(out, window, height, width, channels, full);
}

// A window's rows lie far apart, which the processor does not foresee.
void prefetch(const Window& window, Index height, Index width, Index channels) {
  const bool swapped = std::abs(window.across) != channels * window.item_size;
  const Index rows = swapped ? width : height, pixels = swapped ? height : width;
  const Index apart = swapped ? window.across : window.down;
  const Index reach = (pixels - 1) * (swapped ? window.down : window.across);
  const char* first = reinterpret_cast<const char*>(window.address) + std::min<Index>(reach, 0);
  for (Index row = 0; row < rows; ++row)
    for (Index at = 0; at < std::abs(reach) + 64; at += 64) __builtin_prefetch(first + row * apart + at);
}

// `twin`, if there is one, gets a copy of each window while that is in the cache.
void cut_all(float* out, float* twin, const Window* windows, Index count, Index height, Index width, Index channels) {
  for (Index n = 0; n < count; ++n, out += height * width * channels) {
    const Window& window = windows[n];
    if (n + 1 < count) prefetch(windows[n + 1], height, width, channels);
    if (window.item_size == 1) cut<std::uint8_t>(out, window, height, width, channels, 255.f);
    else if (window.item_size == 2) cut<std::uint16_t>(out, window, height, width, channels, 65535.f);
    else cut<float>(out, window, height, width, channels, 1.f);
    const Index size = height * width * channels;
    if (twin) std::memcpy(twin + n * size, out, size * sizeof(float));
  }
}

#if defined(__x86_64__)
__attribute__((target("avx2"), flatten)) void cut_all_avx2(float* out, float* twin, const Window* windows, Index count,
                                                           Index height, Index width, Index channels) {
  cut_all(out, twin, windows, count, height, width, channels);
}
#endif

}  // namespace

EXPORT void nbkit_cut_windows(float* out, float* twin, const void* table, Index count, Index height, Index width,
                              Index channels) {
  const Window* windows = static_cast<const Window*>(table);
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return cut_all_avx2(out, twin, windows, count, height, width, channels);
#endif
  cut_all(out, twin, windows, count, height, width, channels);
}

}  // namespace nbkit
