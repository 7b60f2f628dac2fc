target_sources(moefuse PRIVATE
  activation.cpp
  bank.cpp
  experts.cpp
  layer.cpp
  layout.cpp
  operands.cpp
  pack.cpp
  plan.cpp
  rows.cpp
  simd/kernels.cpp)
target_link_libraries(moefuse PRIVATE hwy::hwy)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/router/CMakeLists.txt)
  add_subdirectory(router)
endif()
