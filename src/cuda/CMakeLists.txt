if(NOT MOEFUSE_CUDA)
  target_sources(moefuse PRIVATE absent.cpp)
  return()
endif()

target_sources(moefuse PRIVATE elementwise.cu memory.cpp replay.cpp runtime.cpp)
target_link_libraries(moefuse PRIVATE CUDA::cudart_static)
target_compile_options(moefuse PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>")
add_subdirectory(experts)
add_subdirectory(router)
