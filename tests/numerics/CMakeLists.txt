target_sources(moefuse_tests PRIVATE contract_test.cpp options_test.cpp random_test.cpp shapes_test.cpp)
