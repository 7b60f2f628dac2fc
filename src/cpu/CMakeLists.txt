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

add_subdirectory(router)
