// The two ends of a step whose batch is cut on the device. cropping.py lays out their table.
//
// The arithmetic is the host's, rounded after each operation, so the batches are the same.
#include "common.cuh"

using Word = unsigned long long;

// Word `number` of NumPy's Philox4x64-10, with the key (seed, purpose), from (0, position, 0, 0).
NB_INLINE Word philox(Word seed, Word purpose, Word position, Word number) {
  constexpr Word FIRST = 0xD2E7470EE14C6C93ull, SECOND = 0xCA5A826395121157ull;
  Word a = number / 4 + 1, b = position, c = 0, d = 0;  // NumPy counts up before it draws.
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const Word new_a = __umul64hi(SECOND, c) ^ b ^ seed, new_c = __umul64hi(FIRST, a) ^ d ^ purpose;
    b = SECOND * c, d = FIRST * a, a = new_a, c = new_c;
    seed += 0x9E3779B97F4A7C15ull, purpose += 0xBB67AE8584CAA73Bull;
  }
  return number % 4 == 0 ? a : number % 4 == 1 ? b : number % 4 == 2 ? c : d;
}

// As backend/cropping.py describes them. The order of the channels may follow a Crop.
struct Window { long long address, deep, down, across, itemsize; };
struct Crop {
  Window sides[2];
  long long seed, step;
  double noise;
  float gain, offset;
};

// Begins step number *cursor of the table: sets the optimizers' settings, and cuts the inputs
// (blockIdx.z = 0) and the targets of sample blockIdx.x. `ranges` has an offset and a width for
// each channel of the inputs, and then of the targets.
extern "C" __global__ void begin_step(
    const float* cursor, const float* table, int row_size, float* settings, int settings_size,
    int crops_at, int crop_words, const float* ranges, const float* quantiles, int purpose,
    int first_sample, float* x, int x_size, int x_height, int x_width, int x_channels, float* y,
    int y_size, int y_height, int y_width, int y_channels) {
  const float* row = table + int(*cursor) * row_size;
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0)
    for (int i = threadIdx.x; i < settings_size; i += THREADS) settings[i] = row[i];

  const long long* words = reinterpret_cast<const long long*>(row + crops_at) + blockIdx.x * crop_words;
  const Crop* crop = reinterpret_cast<const Crop*>(words);
  const long long* order = crop_words * sizeof *words > sizeof *crop ? words + sizeof *crop / sizeof *words : nullptr;
  const bool is_input = blockIdx.z == 0;
  const Window window = crop->sides[blockIdx.z];
  const int size = is_input ? x_size : y_size, width = is_input ? x_width : y_width;
  const int height = is_input ? x_height : y_height, channels = is_input ? x_channels : y_channels;
  const float noise = is_input ? float(crop->noise) : 0.f;
  float* out = (is_input ? x : y) + blockIdx.x * size;
  ranges += is_input ? 0 : 2 * x_channels;

  for (int i = blockIdx.y * THREADS + threadIdx.x; i < size; i += gridDim.y * THREADS) {
    const int pixel = i / channels, channel = order ? int(order[i % channels]) : i % channels;
    const int line = pixel / width;
    const long long at = window.address + line / height * window.deep + line % height * window.down +
                         pixel % width * window.across + channel * window.itemsize;
    float value = window.itemsize == 1   ? __fdiv_rn(*reinterpret_cast<const unsigned char*>(at), 255.f)
                  : window.itemsize == 2 ? __fdiv_rn(*reinterpret_cast<const unsigned short*>(at), 65535.f)
                                         : *reinterpret_cast<const float*>(at);
    value = __fdiv_rn(__fadd_rn(value, -ranges[2 * channel]), ranges[2 * channel + 1]);
    if (is_input && (crop->gain != 1.f || crop->offset != 0.f))
      value = __fadd_rn(__fmul_rn(value, crop->gain), crop->offset);
    if (noise != 0.f) {  // Each word gives four numbers.
      const Word place = Word(first_sample + blockIdx.x) * size + i;
      const Word word = philox(crop->seed, purpose, crop->step, place / 4);
      value = __fadd_rn(value, __fmul_rn(quantiles[word >> place % 4 * 16 & 0xffff], noise));
    }
    out[i] = value;
  }
}

// Keeps the step's report, and moves on to the table's next row. It runs as one block.
extern "C" __global__ void end_step(float* cursor, const float* report, float* reports, int size) {
  const int row = int(*cursor);
  for (int i = threadIdx.x; i < size; i += THREADS) reports[row * size + i] = report[i];
  __syncthreads();
  if (threadIdx.x == 0) *cursor = float(row + 1);
}
