if(NOT MOEFUSE_CUDA)
  return()
endif()

target_link_libraries(moefuse PRIVATE CUDA::cudart_static)
target_compile_options(moefuse PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>")
add_subdirectory(experts)
