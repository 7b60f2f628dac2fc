#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "cli/commands.hpp"
#include "cli/interrupt.hpp"
#include "cli/text.hpp"

namespace moefuse::cli {
namespace {

// On standard error: one line that a terminal redraws, or a line every 10% in a log.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { erase(); }

  void update(const QuantizeProgress& progress) {
    const std::uint64_t percent = 100 * progress.bytes_done / std::max<std::uint64_t>(progress.bytes_total, 1);
    if (percent < next_percent_) return;
    const std::uint64_t step = terminal_ ? 1 : 10;
    next_percent_ = percent - percent % step + step;
    erase();
    fmt::print(stderr, "{:3}% of {}{}", percent, format_bytes(progress.bytes_total), terminal_ ? "" : "\n");
  }

  void erase() const {
    if (terminal_) std::fputs("\r\x1b[K", stderr);
  }

 private:
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  std::uint64_t next_percent_ = 0;
};

}  // namespace

void quantize(const ConvertOptions& options) {
  defer_interrupts();
  ProgressLine line;
  const auto on_progress = [&](const QuantizeProgress& progress) {
    throw_if_interrupted();
    line.update(progress);
  };
  const auto on_layer = [&](const LayerError& layer) {
    line.erase();
    print_line(fmt::format("layer {}: relative error {:.4f}", layer.layer, layer.relative_error));
    throw_if_interrupted();
  };
  const QuantizeReport report =
      quantize_checkpoint(options.checkpoint, options.output, options.format,
                          {.device = options.device, .on_progress = on_progress, .on_layer = on_layer});
  line.erase();
  print_line(fmt::format("Wrote {} in {}: {}, from {}.", options.output.string(), to_string(options.format),
                         format_bytes(report.output_bytes), format_bytes(report.input_bytes)));
}

}  // namespace moefuse::cli
