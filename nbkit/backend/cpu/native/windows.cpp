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
  for (Index i = 0; i < count; ++i) to[i] = from[i] / full;
}

// A turned window is first gathered in its own type, some pixels at a time, so that the
// conversion always runs over contiguous values and vectorises.
template <class T, int CHANNELS>
void cut(float* out, const Window& window, Index height, Index width, Index channels, float full) {
  constexpr Index ROOM = 1024;
  const Index c = CHANNELS ? CHANNELS : channels, across = window.across, most = ROOM / c;
  T gathered[ROOM];
  for (Index y = 0; y < height; ++y, out += width * c) {
    const char* row = reinterpret_cast<const char*>(window.address) + y * window.down;
    if (across == c * Index(sizeof(T))) {
      convert(out, reinterpret_cast<const T*>(row), width * c, full);
    } else if (most == 0) {
      for (Index x = 0; x < width; ++x)
        convert(out + x * c, reinterpret_cast<const T*>(row + x * across), c, full);
    } else {
      for (Index first = 0; first < width; first += most) {
        const Index count = std::min(most, width - first);
        const char* from = row + first * across;
#pragma GCC unroll 4
        for (Index x = 0; x < count; ++x, from += across)
          std::memcpy(gathered + x * c, from, c * sizeof(T));
        convert(out + first * c, gathered, count * c, full);
      }
    }
  }
}

template <class T>
void cut(float* out, const Window& window, Index height, Index width, Index channels, float full) {
  if (channels == 1) cut<T, 1>(out, window, height, width, channels, full);
  else if (channels == 3) cut<T, 3>(out, window, height, width, channels, full);
  else cut<T, 0>(out, window, height, width, channels, full);
}

}  // namespace

EXPORT void nbkit_cut_windows(float* out, const void* table, Index count, Index height, Index width,
                              Index channels) {
  for (Index n = 0; n < count; ++n, out += height * width * channels) {
    const Window& window = static_cast<const Window*>(table)[n];
    if (window.item_size == 1) cut<std::uint8_t>(out, window, height, width, channels, 255.f);
    else if (window.item_size == 2) cut<std::uint16_t>(out, window, height, width, channels, 65535.f);
    else cut<float>(out, window, height, width, channels, 1.f);
  }
}

}  // namespace nbkit
