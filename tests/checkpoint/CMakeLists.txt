target_sources(moefuse_tests PRIVATE
  config_test.cpp
  files_test.cpp
  layouts.cpp
  load_test.cpp
  quantize_test.cpp
  synthetic.cpp)
