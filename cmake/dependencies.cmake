# Each library comes from the system or, failing that, from a pinned download that is linked statically.
include(FetchContent)

set(FMT_INSTALL OFF CACHE INTERNAL "")
FetchContent_Declare(fmt
  URL https://github.com/fmtlib/fmt/archive/refs/tags/9.1.0.tar.gz
  URL_HASH SHA256=5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2
  SYSTEM FIND_PACKAGE_ARGS 9 CONFIG)

foreach(part CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${part} OFF CACHE INTERNAL "")
endforeach()
FetchContent_Declare(hwy
  URL https://github.com/google/highway/archive/refs/tags/1.2.0.tar.gz
  URL_HASH SHA256=7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343
  SYSTEM FIND_PACKAGE_ARGS 1.0.3 CONFIG)

FetchContent_Declare(nlohmann_json
  URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
  URL_HASH SHA256=d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d
  SYSTEM FIND_PACKAGE_ARGS 3.11 CONFIG)

FetchContent_Declare(CLI11
  URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
  URL_HASH SHA256=f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a
  SYSTEM FIND_PACKAGE_ARGS 2.1 CONFIG)

FetchContent_MakeAvailable(fmt hwy nlohmann_json CLI11)
if(fmt_VERSION VERSION_GREATER_EQUAL 12)  # where the quick-to-compile fmt/core.h no longer declares fmt::format
  add_compile_definitions(FMT_DEPRECATED_HEAVY_CORE)
endif()
if(NOT TARGET hwy::hwy)  # only an installed Highway has the namespace
  add_library(hwy::hwy ALIAS hwy)
endif()

if(MOEFUSE_TESTS)
  set(INSTALL_GTEST OFF CACHE INTERNAL "")
  FetchContent_Declare(GTest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926
    SYSTEM FIND_PACKAGE_ARGS 1.12 CONFIG)
  FetchContent_MakeAvailable(GTest)
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)
