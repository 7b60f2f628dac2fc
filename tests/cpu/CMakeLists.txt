target_sources(moefuse_tests PRIVATE cpu_test.cpp)
target_link_libraries(moefuse_tests PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
