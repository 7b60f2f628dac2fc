cmake_minimum_required(VERSION 3.25)
project(moefuse VERSION 0.1.0 LANGUAGES CXX)

find_package(CUDAToolkit 12.8 QUIET)
option(MOEFUSE_CUDA "Build the CUDA back end" ${CUDAToolkit_FOUND})
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(tests_by_default ON)
endif()
option(MOEFUSE_TESTS "Build the tests and examples" ${tests_by_default})
option(MOEFUSE_PYTHON "Build the Python package" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(GNUInstallDirs)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

if(MOEFUSE_CUDA)
  find_package(CUDAToolkit 12.8 REQUIRED)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "The CUDA compiler")
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_EXTENSIONS OFF)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # src/cuda names them
  enable_language(CUDA)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake learns this in 3.25.2; Debian 12 has 3.25.1
endif()
message(STATUS "moefuse: CUDA back end: ${MOEFUSE_CUDA}")

include(cmake/dependencies.cmake)

# Options structs are filled by designated initializers, which leave members out on purpose.
set(warnings -Wall -Wextra -Wshadow -Wnon-virtual-dtor -Wno-missing-field-initializers)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")

add_library(moefuse SHARED)
add_library(moefuse::moefuse ALIAS moefuse)
target_compile_features(moefuse INTERFACE cxx_std_20)
target_include_directories(moefuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_link_libraries(moefuse PRIVATE fmt::fmt OpenMP::OpenMP_CXX)
# The library keeps its own copies of inline functions, whatever a less optimized program defines.
target_link_options(moefuse PRIVATE LINKER:-Bsymbolic-functions)

foreach(part core layer cpu cuda checkpoint reference cli)
  add_subdirectory(src/${part})
endforeach()

if(MOEFUSE_PYTHON)
  add_subdirectory(python)
endif()

if(MOEFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
endif()

include(cmake/install.cmake)
