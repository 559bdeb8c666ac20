// All kernels, compiled once for each instruction set by the isa_*.cpp files.
namespace nbkit::NB_ISA {
namespace {

#include "simd.hpp"

#include "../../arithmetic.h"
#include "tile.hpp"
#include "band.hpp"
#include "passes.hpp"
#include "winograd.hpp"
#include "convolve.hpp"
#include "weight_gradient.hpp"
#include "elementwise.hpp"
#include "copy.hpp"
#include "sums.hpp"
#include "channels.hpp"

}  // namespace

void build(Program& program, const std::string& operation, Arguments arguments) {
  if (operation == "Convolve") return build_convolve(program, arguments);
  if (operation == "WeightGradient") return build_weight_gradient(program, arguments);
  if (operation == "ChannelSum") return build_channel_sum(program, arguments);
  if (operation == "Normalize") return build_normalize(program, arguments);
  if (operation == "NormalizeGradient") return build_normalize_gradient(program, arguments);
  if (operation == "Mix") return build_mix(program, arguments);
  if (operation == "Drop") return build_drop(program, arguments);
  if (operation == "SoftmaxLoss") return build_softmax_loss(program, arguments);
  if (operation == "Activate") return build_activate(program, arguments);
  if (operation == "Gate") return build_gate(program, arguments);
  if (operation == "Copy") return build_copy(program, arguments);
  if (operation == "Zero") return build_zero(program, arguments);
  if (operation == "Loss") return build_loss(program, arguments);
  if (operation == "SquaredNorm") return build_squared_norm(program, arguments);
  if (operation == "Guard") return build_guard(program, arguments);
  if (operation == "Update") return build_update(program, arguments);
  throw std::invalid_argument("there is no kernel for " + operation);
}

}  // namespace nbkit::NB_ISA
