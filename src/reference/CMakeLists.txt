add_library(moefuse_reference STATIC compare.cpp expert.cpp host_tensor.cpp layer.cpp quantizer.cpp router.cpp weights.cpp)
target_include_directories(moefuse_reference PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(moefuse_reference PUBLIC moefuse PRIVATE OpenMP::OpenMP_CXX)
# The activation quantizers are defined to the bit, so no multiply and add may fuse.
target_compile_options(moefuse_reference PRIVATE -ffp-contract=off)
