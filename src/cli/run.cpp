#include <fmt/core.h>

#include <stdexcept>

#include "cli/check.hpp"
#include "cli/commands.hpp"
#include "cli/interrupt.hpp"
#include "cli/text.hpp"

namespace moefuse::cli {
namespace {

namespace fs = std::filesystem;

// Files are compared, not their names, so a link to an input is refused too.
void refuse_harmful_output(const RunOptions& options) {
  if (!fs::exists(options.output)) return;
  const auto refuse = [&](std::string_view what) {
    throw std::invalid_argument(fmt::format("--output {} is {}; choose another name", options.output.string(), what));
  };
  const auto is_output = [&](const fs::path& path) { return fs::exists(path) && fs::equivalent(path, options.output); };
  if (!fs::is_regular_file(options.output)) refuse("not a regular file");
  if (is_output(options.input)) refuse("the input");
  for (const fs::path& file :
       fs::recursive_directory_iterator(options.checkpoint, fs::directory_options::skip_permission_denied)) {
    if (is_output(file)) refuse("a file of the checkpoint");
  }
}

std::string describe(const TensorView& tensor) {
  const std::string sizes = join(tensor.sizes(), ", ", [](std::int64_t size) { return std::to_string(size); });
  return fmt::format("{} [{}]", to_string(tensor.dtype), sizes);
}

struct Tokens {
  TensorView stored;  // "x" as the file has it
  TensorView x;       // [T, H]
  TensorView ids;     // [T], for a hash-routed layer
};

Tokens read_tokens(const Safetensors& file, const fs::path& path, int hidden, bool hash_routed) {
  const auto refuse = [&](std::string_view name, std::string_view wanted) {
    throw std::invalid_argument(fmt::format("{}: tensor '{}' is {}, but the layer needs {}", path.string(), name,
                                            describe(file.tensor(name)), wanted));
  };
  const TensorView x = file.tensor("x");
  const bool floats = x.dtype == DType::kF32 || x.dtype == DType::kBF16 || x.dtype == DType::kF16;
  if (!floats || x.rank == 0 || x.sizes().back() != hidden) refuse("x", fmt::format("floats [..., {}]", hidden));
  const std::int64_t count = x.elements() / hidden;
  Tokens tokens{.stored = x, .x = TensorView::dense(x.data, x.dtype, {count, hidden})};
  if (hash_routed) {
    const TensorView ids = file.tensor("token_ids");
    const bool integers = ids.dtype == DType::kI32 || ids.dtype == DType::kI64;
    if (!integers || ids.elements() != count) refuse("token_ids", fmt::format("{} ids, I32 or I64", count));
    tokens.ids = TensorView::dense(ids.data, ids.dtype, {count});
  }
  return tokens;
}

void report_verdict(const Verdict& verdict) {
  const reference::Comparison& comparison = verdict.comparison;
  const std::string errors =
      fmt::format("relative error {:.4f} (limit {}), worst row {:.4f} (limit {})", comparison.whole,
                  verdict.bounds.whole, comparison.worst_row, verdict.bounds.row);
  if (!comparison.passed) {
    throw std::runtime_error(fmt::format("the output differs from the oracle's on {} rows: {}", verdict.rows, errors));
  }
  print_line(fmt::format("Check passed on {} rows: {}.", verdict.rows, errors));
  if (verdict.near_ties > 0) print_line(fmt::format("Rows excused for a near-tie in routing: {}.", verdict.near_ties));
}

}  // namespace

void run(const RunOptions& options) {
  if (options.output.empty() && !options.check) throw std::invalid_argument("give --output, --check or both");
  const Checkpoint checkpoint(options.checkpoint);
  refuse_harmful_output(options);
  const Safetensors file(options.input);
  const Tokens tokens =
      read_tokens(file, options.input, checkpoint.info().hidden, checkpoint.layer(options.layer).hash_routed);
  const std::int64_t count = tokens.x.shape[0];

  const MoE layer = checkpoint.load(options.layer, options.load);
  const Device device = layer.device();
  const DType type = token_type(layer.parts().banks.front().experts.config());
  const Tensor x = convert(copy_to(tokens.x, device), type);
  const Tensor token_ids = copy_to(tokens.ids, device);
  const Tensor y(tokens.x.dtype == DType::kF32 ? DType::kF32 : type, tokens.x.sizes(), device);
  layer.forward(x, y, {}, token_ids);
  synchronize(device);
  print_line(fmt::format("Ran layer {} on {} tokens, on {}.", options.layer, count, to_string(device)));

  if (options.check && count > 0) {
    report_verdict(check_moe(checkpoint.weights(options.layer, options.load), x, token_ids, y,
                             reference::spread_sample(count, options.check_rows)));
  }
  if (!options.output.empty()) {
    const NamedTensor result{"y", TensorView::dense(y.view().data, y.view().dtype, tokens.stored.sizes(), device)};
    defer_interrupts();
    write_safetensors(options.output, {&result, 1});
  }
}

}  // namespace moefuse::cli
