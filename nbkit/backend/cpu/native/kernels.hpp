// All kernels, compiled once for each instruction set by the isa_*.cpp files.
namespace nbkit::NB_ISA {
namespace {

#include "simd.hpp"

#include "../../arithmetic.h"
#include "matrices/tile.hpp"
#include "matrices/prefetch.hpp"
#include "matrices/matrix.hpp"
#include "convolution/band.hpp"
#include "convolution/passes.hpp"
#include "convolution/operands.hpp"
#include "convolution/partial_sums.hpp"
#include "convolution/winograd_lines.hpp"
#include "convolution/winograd_pass.hpp"
#include "convolution/winograd.hpp"
#include "convolution/winograd_gradient.hpp"
#include "convolution/convolve.hpp"
#include "convolution/weight_gradient.hpp"
#include "convolution/depthwise.hpp"
#include "matrices/matmul.hpp"
#include "convolution/grouped.hpp"
#include "max_pool.hpp"
#include "gather.hpp"
#include "elementwise/blocks.hpp"
#include "elementwise/elementwise.hpp"
#include "matrices/attention.hpp"
#include "elementwise/update.hpp"

}  // namespace

void build(Program& program, const std::string& operation, Arguments arguments) {
  if (operation == "Convolve") return build_convolve(program, arguments);
  if (operation == "WeightGradient") return build_weight_gradient(program, arguments);
  if (operation == "Matmul") return build_matmul(program, arguments);
  if (operation == "Attention") return build_attention(program, arguments);
  if (operation == "AttentionGradient") return build_attention_gradient(program, arguments);
  if (operation == "MaxPool") return build_max_pool(program, arguments);
  if (operation == "MaxPoolGradient") return build_max_pool_gradient(program, arguments);
  if (operation == "Gather") return build_gather(program, arguments);
  if (operation == "Elementwise") return build_elementwise(program, arguments);
  if (operation == "Guard") return build_guard(program, arguments);
  if (operation == "Update") return build_update(program, arguments);
  throw std::invalid_argument("there is no kernel for " + operation);
}

}  // namespace nbkit::NB_ISA
