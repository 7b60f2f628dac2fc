add_library(moefuse_reference STATIC compare.cpp)
target_include_directories(moefuse_reference PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(moefuse_reference PUBLIC moefuse PRIVATE OpenMP::OpenMP_CXX)
