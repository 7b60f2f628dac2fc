# These need no GPU: they run the kernels' scheduling and bit layouts on the host.
target_sources(moefuse_tests PRIVATE schedule_test.cpp)

if(MOEFUSE_CUDA)
  add_library(moefuse_codec_round_trip OBJECT round_trip.cu)
  target_include_directories(moefuse_codec_round_trip PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(moefuse_codec_round_trip PRIVATE --expt-relaxed-constexpr -Xcompiler=-fno-strict-aliasing)
  target_link_libraries(moefuse_codec_round_trip PRIVATE moefuse)
  target_sources(moefuse_tests PRIVATE codec_test.cpp)
  target_link_libraries(moefuse_tests PRIVATE moefuse_codec_round_trip CUDA::cudart_static)
endif()
