// Shows what a precision makes of activations.
#include "backend/backend.hpp"
#include "layer/checks.hpp"
#include "layer/config.hpp"
#include "moefuse/experts.hpp"

namespace moefuse {

Tensor round_activations(const TensorView& x, const ExpertsOptions& options, Stream stream) {
  layer::check_options(options);
  const Precision precision = options.precision.value_or(Precision::kBF16);
  layer::check_tensor("x", x, {layer::token_type(precision)}, {{"T"}, {"K"}}, x.device);
  layer::check_width("K", x.shape[1]);
  const int group = layer::activation_group(precision);
  if (precision != Precision::kFP8 && x.shape[1] % group != 0) {
    layer::refuse("K is {}, but must be a multiple of {} for precision {}", x.shape[1], group, to_string(precision));
  }
  if (precision == Precision::kBF16 || precision == Precision::kF16) return convert(x, DType::kF32, stream);
  backend::RoundCall call{.options = options,
                          .x = layer::readable_rows("x", x),
                          .tokens = layer::checked_tokens(x.shape[0]),
                          .cols = static_cast<int>(x.shape[1])};
  call.options.precision = precision;

  Tensor out(DType::kF32, x.sizes(), x.device);
  call.out = static_cast<float*>(out.view().data);
  if (call.tokens > 0) backend::experts_on(x.device).round_activations(call, {x.device, stream});
  return out;
}

}  // namespace moefuse
