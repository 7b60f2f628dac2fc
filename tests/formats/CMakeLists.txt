target_sources(moefuse_tests PRIVATE encodings_test.cpp quantize_test.cpp router_test.cpp tensor_test.cpp
  weights_test.cpp)
