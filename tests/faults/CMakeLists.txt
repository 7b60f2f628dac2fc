target_sources(moefuse_tests PRIVATE
  concurrency_test.cpp determinism_test.cpp memory_test.cpp routing_test.cpp unit_layer.cpp weights_test.cpp)
