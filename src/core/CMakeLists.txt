target_sources(moefuse PRIVATE
  copy.cpp device.cpp elementwise_cpu.cpp quantize.cpp quantized.cpp random.cpp tensor.cpp timing.cpp views.cpp
  weights.cpp)
# A fused multiply-add would round differently from the GPU. The other two flags change no result, and let the compiler
# vectorize the encodings.
set_source_files_properties(elementwise_cpu.cpp TARGET_DIRECTORY moefuse
  PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-fno-trapping-math;-fno-math-errno")
