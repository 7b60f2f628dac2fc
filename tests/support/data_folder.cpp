#include "support/data_folder.hpp"

#include <cstdlib>

namespace moefuse::test {

std::optional<std::filesystem::path> find_data(const std::filesystem::path& relative) {
  const char* chosen = std::getenv("MOEFUSE_TEST_DATA");
  const std::filesystem::path folder = chosen != nullptr ? chosen : MOEFUSE_SOURCE_DIR "/../shared/data";
  if (!std::filesystem::exists(folder / relative)) return std::nullopt;
  return folder / relative;
}

}  // namespace moefuse::test
