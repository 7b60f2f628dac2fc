target_sources(moefuse_tests PRIVATE
  contract_test.cpp decoding_test.cpp grouped_test.cpp options_test.cpp oracle_test.cpp quantizers_test.cpp
  random_test.cpp routers_test.cpp sanitize_test.cpp shapes_test.cpp)
