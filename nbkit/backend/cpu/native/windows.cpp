// Cuts windows out of images for the loader, turned and converted to float in one pass.
#include "program.hpp"

namespace nbkit {
namespace {

// One row of the table that windows.py fills. Strides are in bytes, and may be negative.
struct Window {
  Index address, down, across, item_size;
};

template <class T, int CHANNELS>
void cut(float* __restrict out, const Window& window, Index height, Index width, Index channels,
         float full) {
  const Index c = CHANNELS ? CHANNELS : channels, count = height * width * c;
  for (Index y = 0; y < height; ++y) {
    const char* row = reinterpret_cast<const char*>(window.address) + y * window.down;
    float* to = out + y * width * c;
    if (window.across == c * Index(sizeof(T))) {
      for (Index i = 0; i < width * c; ++i) to[i] = reinterpret_cast<const T*>(row)[i];
      continue;
    }
    for (Index x = 0; x < width; ++x)
      for (Index i = 0; i < c; ++i)
        to[x * c + i] = reinterpret_cast<const T*>(row + x * window.across)[i];
  }
  if (full != 1.f)
    for (Index i = 0; i < count; ++i) out[i] /= full;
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
