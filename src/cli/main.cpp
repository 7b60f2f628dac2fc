// The command line: its options, its help and its exit statuses.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <map>
#include <memory>
#include <new>

#include "cli/commands.hpp"
#include "cli/interrupt.hpp"
#include "cli/text.hpp"
#include "moefuse/error.hpp"

namespace moefuse::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

// So that tokens * top_k, and experts * capacity, fit an int.
constexpr int kMostTokens = 1 << 24;
constexpr int kMostCapacity = 1 << 19;

constexpr std::string_view kPrecisions = "bf16, f16, fp8, mxfp8 or nvfp4";

// Leaves out which options need or exclude which: the descriptions say so more briefly.
class HelpFormatter : public CLI::Formatter {
 public:
  std::string make_option_opts(const CLI::Option* option) const override {
    const bool takes_value = option->nonpositional() && option->get_expected_min() > 0;
    return (takes_value ? " " + option->get_type_name() : "") + (option->get_required() ? " (required)" : "");
  }
};

// Runs `parse`, whose refusal is a mistake in the use of option `name`.
template <class Parse>
auto parse_value(const std::string& name, const std::string& text, const Parse& parse) {
  try {
    return parse(text);
  } catch (const std::invalid_argument& error) {
    throw CLI::ValidationError(name, error.what());
  }
}

template <class T, class Parse>
CLI::Option* add_parsed(CLI::App& command, const std::string& name, T& value, Parse parse, const std::string& help) {
  const auto store = [&value, name, parse = std::move(parse)](const std::string& text) {
    value = parse_value(name, text, parse);
  };
  return command.add_option_function<std::string>(name, store, help)->type_name("NAME");
}

// One argument holds the whole list, so that a checkpoint may follow it.
CLI::Option* as_list(CLI::Option* option) { return option->delimiter(',')->allow_extra_args(false); }

template <class T>
CLI::Option* add_list(CLI::App& command, const std::string& name, std::vector<T>& values, T (*parse)(std::string_view),
                      const std::string& help) {
  const auto store = [&values, name, parse](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) values.push_back(parse_value(name, text, parse));
  };
  return as_list(command.add_option_function<std::vector<std::string>>(name, store, help))->type_name("NAME,...");
}

template <class Enum, class T>
CLI::Option* add_choice(CLI::App& command, const std::string& name, T& value,
                        const std::map<std::string, Enum>& choices, const std::string& help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  const auto look_up = [choices](const std::string& text) { return choices.at(text); };
  return add_parsed(command, name, value, look_up, help)->check(CLI::IsMember(names).description(""));
}

CLI::Validator between(int least, int most) { return CLI::Range(least, most).description(""); }

template <class T>
CLI::Option* add_number(CLI::App& command, const std::string& name, T& value, int least, const std::string& help) {
  const auto store = [&value](int number) { value = number; };
  return command.add_option_function<int>(name, store, help)->check(between(least, kMostTokens))->type_name("N");
}

CLI::Option* add_path(CLI::App& command, const std::string& name, std::filesystem::path& path,
                      const std::string& help) {
  const auto store = [&path](const std::string& text) { path = text; };
  return command.add_option_function<std::string>(name, store, help)->type_name("PATH");
}

CLI::Option* add_checkpoint(CLI::App& command, std::filesystem::path& folder) {
  return add_path(command, "checkpoint", folder, "A folder with config.json and safetensors files");
}

Device default_device() {
  const std::vector<Device> devices = available_devices();
  return devices.size() > 1 ? devices[1] : devices[0];
}

void require_available(Device device) {
  const std::vector<Device> devices = available_devices();
  if (std::ranges::find(devices, device) != devices.end()) return;
  throw DeviceError(fmt::format("--device {} is absent or unsupported; this build can use {} here", to_string(device),
                                join(devices, ", ", [](Device other) { return to_string(other); })));
}

// The driver is slow to start, so it is asked only by a command that may use it.
void add_device(CLI::App& command, Device& device) {
  const CLI::Option* option =
      add_parsed(command, "--device", device, parse_device, "cpu, cuda or cuda:N (default: the first GPU, if any)");
  command.parse_complete_callback([option, &device] {
    if (option->empty()) {
      device = default_device();
    } else if (device.is_cuda()) {
      require_available(device);
    }
  });
}

void add_batch_invariant(CLI::App& command, bool& flag) {
  command.add_flag("--batch-invariant", flag, "Make a token's bits independent of the rest of the batch");
}

void declare_demo(CLI::App& command, DemoOptions& options) {
  add_device(command, options.device);
  add_path(command, "--keep", options.keep, "Leave the checkpoints and an input file in this new folder");
}

void declare_inspect(CLI::App& command, InspectOptions& options) {
  add_checkpoint(command, options.checkpoint)->required();
  command.add_flag("--json", options.json, "Print one JSON object");
}

void declare_run(CLI::App& command, RunOptions& options) {
  add_checkpoint(command, options.checkpoint)->required();
  add_number(command, "--layer", options.layer, 0, "The layer's index in the model")->required();
  add_path(command, "--input", options.input, "A safetensors file with x [..., H], and token_ids for a hash layer")
      ->required();
  add_path(command, "--output", options.output, "The safetensors file to write y to");
  CLI::Option* check = command.add_flag("--check", options.check, "Fail unless y agrees with the float64 oracle");
  add_number(command, "--check-rows", options.check_rows, 1,
             fmt::format("How many tokens to check, evenly spread (default: {})", options.check_rows))
      ->needs(check);
  add_parsed(command, "--precision", options.load.precision, parse_precision,
             fmt::format("Of the activations: {} (default: the model's)", kPrecisions));
  add_batch_invariant(command, options.load.batch_invariant);
  add_device(command, options.load.device);
  command.footer(
      "Example:\n  moefuse run Qwen3-30B-A3B --layer 3 --input x.safetensors --output y.safetensors --check");
}

void declare_quantize(CLI::App& command, ConvertOptions& options) {
  add_checkpoint(command, options.checkpoint)->required();
  add_path(command, "output", options.output, "A new folder, which appears only once it is complete")->required();
  add_parsed(command, "--format", options.format, parse_format, "fp8, mxfp4, nvfp4 or nf3")->required();
  add_device(command, options.device);
  command.footer("Example:\n  moefuse quantize Qwen3-30B-A3B Qwen3-30B-A3B-NVFP4 --format nvfp4");
}

// The options that describe a layer of random weights.
std::vector<CLI::Option*> declare_random_layer(CLI::App& command, BenchOptions& options) {
  SubjectOptions& subject = options.subject;
  const auto set_groups = [&subject](int groups) {
    subject.router.groups = groups;
    subject.router.top_groups = (groups + 1) / 2;
  };
  return {
      command.add_flag("--standard", options.standard, "The 119 standard cells; the lists then filter them"),
      add_list(command, "--shape", options.shapes, parse_shape, "Named shapes or HxIxExLOCALxK (default: qwen3-30b)"),
      add_list(command, "--format", options.formats, parse_format, "bf16, f16, fp8, mxfp4, nvfp4 (default) or nf3"),
      add_parsed(command, "--hybrid", subject.hybrid, parse_format, "Put a quarter of the experts in this format"),
      command.add_flag("--bias", subject.bias, "Give the experts biases"),
      add_number(command, "--shared-width", subject.shared_width, 0, "moe: the shared expert's I, or 0 (default: I)"),
      add_parsed(command, "--scoring", subject.router.scoring, parse_scoring, "moe: softmax, sigmoid or sqrt_softplus"),
      command
          .add_option_function<int>("--groups", set_groups, "moe: groups of experts, of which the best half compete")
          ->check(between(1, kMaxExperts))
          ->type_name("N"),
  };
}

void declare_bench(CLI::App& command, BenchOptions& options) {
  CLI::Option* checkpoint = add_checkpoint(command, options.checkpoint);
  add_number(command, "--layer", options.layer, 0, "The checkpoint's layer (default: its first MoE layer)")
      ->needs(checkpoint);
  as_list(command.add_option("--tokens", options.tokens, "Default: 1,8,32,128, and on a GPU also 512,2048,8192"))
      ->check(between(1, kMostTokens))
      ->type_name("N,...");
  add_list(command, "--precision", options.precisions, parse_precision,
           fmt::format("Of the activations: {}", kPrecisions));
  add_choice<Entry>(command, "--entry", options.subject.entry,
                    {{"experts", Entry::kExperts}, {"grouped", Entry::kGrouped}, {"moe", Entry::kMoE}},
                    "experts, grouped (rows sorted by expert) or moe (with router and shared expert)");
  add_choice<Routing>(command, "--routing", options.workload.routing,
                      {{"uniform", Routing::kUniform}, {"zipf", Routing::kZipf}, {"hot", Routing::kHot}},
                      "uniform (default), zipf, or hot: one expert takes every token");
  add_number(command, "--capacity", options.workload.capacity, 1, "grouped: set this many rows aside for each expert")
      ->check(between(1, kMostCapacity));
  add_number(command, "--sms", options.workload.max_sms, 1, "Use at most this many multiprocessors (CPU threads)");
  add_batch_invariant(command, options.subject.batch_invariant);
  add_device(command, options.subject.device);
  CLI::Option* rows = add_number(command, "--check-rows", options.check_rows, 1,
                                 fmt::format("How many rows of each cell to check (default: {})", options.check_rows));
  command.add_flag_callback("--no-check", [&options] { options.check_rows = 0; }, "Skip the oracle")->excludes(rows);
  command.add_flag("--json", options.json, "Print one JSON object a cell");
  for (CLI::Option* option : declare_random_layer(command, options)) {
    option->group("Random weights, in place of a checkpoint")->excludes(checkpoint);
  }
  command.footer(
      fmt::format("Named shapes: {}\n\nExamples:\n  moefuse bench --shape dsv3-ep8 --format fp8 --tokens 1,32,2048\n"
                  "  moefuse bench --standard --format nvfp4,mxfp4 --json\n  moefuse bench Qwen3-30B-A3B --layer 3",
                  shape_names()));
}

template <class Options>
void add_command(CLI::App& app, const std::string& name, void (*declare)(CLI::App&, Options&),
                 void (*action)(const Options&), const std::string& help) {
  const auto options = std::make_shared<Options>();
  CLI::App* command = app.add_subcommand(name, help);
  declare(*command, *options);
  command->callback([options, action] { action(*options); });
}

int dispatch(int argc, char** argv) {
  CLI::App app("Runs Mixture-of-Experts layers on the weights that models ship with.", "moefuse");
  app.formatter(std::make_shared<HelpFormatter>());
  app.set_version_flag("--version", "moefuse " MOEFUSE_VERSION);
  app.require_subcommand(0, 1);
  app.footer("`moefuse COMMAND --help` lists a command's options.");
  add_command(app, "demo", declare_demo, demo, "Make a small checkpoint, run it in every format and check it");
  add_command(app, "inspect", declare_inspect, inspect, "Show a checkpoint's MoE layers, formats, router and memory");
  add_command(app, "run", declare_run, run, "Run one layer of a checkpoint on tokens from a file");
  add_command(app, "quantize", declare_quantize, quantize, "Copy a checkpoint with its experts in a smaller format");
  add_command(app, "bench", declare_bench, bench, "Time a layer, and check what the timed calls computed");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  }
  if (!app.get_subcommands().empty()) return 0;
  fmt::print(stderr, "{}", app.help());
  return kBadUsage;
}

int fail(const char* cause) {
  std::fprintf(stderr, "moefuse: %s\n", cause);
  return kFailure;
}

}  // namespace
}  // namespace moefuse::cli

int main(int argc, char** argv) {
  int status = 0;
  try {
    status = moefuse::cli::dispatch(argc, argv);
  } catch (const std::bad_alloc&) {
    status = moefuse::cli::fail("out of memory");
  } catch (const std::exception& error) {
    status = moefuse::cli::fail(error.what());
  }
  moefuse::cli::resume_interrupt();
  return status;
}
