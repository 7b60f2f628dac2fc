target_sources(moefuse_tests PRIVATE bench_test.cpp check_test.cpp command.cpp commands_test.cpp run_test.cpp)
target_link_libraries(moefuse_tests PRIVATE moefuse_commands nlohmann_json::nlohmann_json)
add_dependencies(moefuse_tests moefuse_cli)
