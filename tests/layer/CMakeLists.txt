target_sources(moefuse_tests PRIVATE bank_test.cpp call_test.cpp moe_test.cpp small_layer.cpp workspace_test.cpp)
