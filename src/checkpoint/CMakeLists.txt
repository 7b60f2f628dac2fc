target_sources(moefuse PRIVATE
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
target_link_libraries(moefuse PRIVATE nlohmann_json::nlohmann_json)
