# The time goes to the library and the oracle, so optimizing more than the drawing of routes would only slow the build.
add_compile_options(-O0)
set_source_files_properties(workload.cpp PROPERTIES COMPILE_OPTIONS -O1)

add_library(moefuse_commands STATIC
  bench.cpp check.cpp demo.cpp inspect.cpp interrupt.cpp json.cpp quantize.cpp report.cpp run.cpp shapes.cpp
  subject.cpp text.cpp workload.cpp)
target_link_libraries(moefuse_commands PUBLIC moefuse_reference fmt::fmt PRIVATE nlohmann_json::nlohmann_json)

add_executable(moefuse_cli main.cpp)
set_target_properties(moefuse_cli PROPERTIES
  OUTPUT_NAME moefuse EXPORT_NAME cli RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_definitions(moefuse_cli PRIVATE MOEFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(moefuse_cli PRIVATE moefuse_commands CLI11::CLI11)
