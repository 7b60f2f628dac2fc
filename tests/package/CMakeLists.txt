add_test(NAME installed_package COMMAND ${CMAKE_COMMAND}
  -DBUILD=${PROJECT_BINARY_DIR} -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/scratch -DGENERATOR=${CMAKE_GENERATOR}
  -DCOMPILER=${CMAKE_CXX_COMPILER} -DFLAGS=${CMAKE_CXX_FLAGS} -P ${CMAKE_CURRENT_SOURCE_DIR}/install_and_use.cmake)

# Never built here: it puts the program in compile_commands.json, for editors and clang-tidy.
add_executable(moefuse_consumer EXCLUDE_FROM_ALL consumer/main.cpp)
target_link_libraries(moefuse_consumer PRIVATE moefuse::moefuse)
