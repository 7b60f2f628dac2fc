// A checkpoint is described and loaded, or refused.
// The input is config.json, hf_quant_config.json, the index and a shard's header; an empty one is left out.
#include <stdexcept>
#include <tuple>

#include "folder.hpp"
#include "moefuse/checkpoint.hpp"
#include "moefuse/error.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace moefuse;
  std::string_view input(data, size);
  const fuzz::Folder folder;
  for (const char* file : {"config.json", "hf_quant_config.json", "model.safetensors.index.json"}) {
    if (const std::string_view text = fuzz::take_part(input); !text.empty()) folder.write(file, text);
  }
  // This byte is a small positive number in every type.
  if (!input.empty()) folder.write("a.safetensors", fuzz::safetensors_file(input, std::string(32768, '\x38')));

  try {
    const Checkpoint checkpoint(folder.path);
    if (checkpoint.info().layers.empty()) return 0;
    const int layer = checkpoint.info().layers.back().index;
    std::ignore = checkpoint.files(layer);
    std::ignore = checkpoint.load(layer);
    std::ignore = checkpoint.weights(layer, {.precision = Precision::kNVFP4, .tensor_parallel = {1, 2}});
  } catch (const CheckpointError&) {
    return 0;
  } catch (const std::invalid_argument&) {
    return 0;
  }
  return 0;
}
