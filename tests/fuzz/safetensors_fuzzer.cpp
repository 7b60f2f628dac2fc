// A file opens or is refused, and an open file's tensors hold nothing but its own bytes.
// The input is a header and its data, or, if it does not start with a brace, the file itself.
#include <cstdlib>

#include "folder.hpp"
#include "moefuse/checkpoint.hpp"
#include "moefuse/error.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace moefuse;
  std::string_view input(data, size);
  std::string bytes(input);
  if (input.starts_with('{')) {
    const std::string_view header = fuzz::take_part(input);
    bytes = fuzz::safetensors_file(header, input);
  }
  const fuzz::Folder folder;
  folder.write("file", bytes);
  try {
    const Safetensors file(folder.path / "file");
    for (const std::string& name : file.names()) {
      const TensorView view = file.tensor(name);
      // ASan does not watch mapped files.
      const std::string_view contents(static_cast<const char*>(view.data), view.elements() * size_of(view.dtype));
      if (bytes.find(contents) == std::string::npos) std::abort();
    }
  } catch (const CheckpointError&) {
    return 0;
  }
  return 0;
}
