target_sources(moefuse_tests PRIVATE
  arena.cpp cases.cpp data_folder.cpp device_test.cpp grouped.cpp problem.cpp random_bank.cpp repeats.cpp report.cpp
  runner.cpp tensors.cpp)
target_compile_definitions(moefuse_tests PRIVATE MOEFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(moefuse_tests PRIVATE OpenMP::OpenMP_CXX)
# The one file whose loops touch every weight.
set_source_files_properties(tensors.cpp TARGET_DIRECTORY moefuse_tests PROPERTIES
  COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)

if(MOEFUSE_CUDA)
  target_sources(moefuse_tests PRIVATE gpu.cu)
  target_link_libraries(moefuse_tests PRIVATE CUDA::cudart_static)
  target_compile_options(moefuse_tests PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-arch=sm_90>)
else()
  target_sources(moefuse_tests PRIVATE gpu_absent.cpp)
endif()
