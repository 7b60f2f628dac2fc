set(sources
  batch.cpp
  block.cpp
  checkpoint.cpp
  config.cpp
  families.cpp
  files.cpp
  json.cpp
  layer_reader.cpp
  linear.cpp
  output_layout.cpp
  parallel.cpp
  quantization.cpp
  quantize.cpp
  safetensors.cpp
  shards.cpp
  side_files.cpp)
target_sources(moefuse PRIVATE ${sources})
# As one translation unit, they compile the JSON library once.
set_target_properties(moefuse PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${sources} TARGET_DIRECTORY moefuse PROPERTIES UNITY_GROUP checkpoint)
target_link_libraries(moefuse PRIVATE nlohmann_json::nlohmann_json)
