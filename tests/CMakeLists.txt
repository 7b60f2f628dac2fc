add_executable(moefuse_tests)
target_include_directories(moefuse_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(moefuse_tests PRIVATE moefuse moefuse_reference fmt::fmt GTest::gtest_main)
target_precompile_headers(moefuse_tests PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${CMAKE_CURRENT_SOURCE_DIR}/support/precompiled.hpp>")
# The time goes to the library and the oracle, so optimizing the tests themselves would only slow the build.
target_compile_options(moefuse_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()

add_test(NAME moefuse_tests COMMAND moefuse_tests --gtest_brief=1)
