target_sources(moefuse_tests PRIVATE data_folder.cpp device_test.cpp)
target_compile_definitions(moefuse_tests PRIVATE MOEFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
