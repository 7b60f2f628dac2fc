target_sources(moefuse_tests PRIVATE
  arena.cpp cases.cpp data_folder.cpp device_test.cpp problem.cpp random_bank.cpp report.cpp runner.cpp tensors.cpp)
target_compile_definitions(moefuse_tests PRIVATE MOEFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(moefuse_tests PRIVATE OpenMP::OpenMP_CXX)
# The one file whose loops touch every weight.
set_source_files_properties(tensors.cpp TARGET_DIRECTORY moefuse_tests PROPERTIES
  COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
