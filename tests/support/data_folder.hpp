// Finds real model data, which is kept outside the repository.
#pragma once

#include <filesystem>
#include <optional>

namespace moefuse::test {

// `relative` under $MOEFUSE_TEST_DATA, or else under the data folder beside the checkout.
// Nothing if it does not exist, and then the test should skip.
std::optional<std::filesystem::path> find_data(const std::filesystem::path& relative);

}  // namespace moefuse::test
