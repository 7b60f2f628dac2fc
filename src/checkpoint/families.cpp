#include "checkpoint/families.hpp"

#include <fmt/core.h>

#include <array>

namespace moefuse::checkpoint {
namespace {

constexpr auto kFamilies = std::to_array<Family>({
    {.model_types = "deepseek_v2",
     .routing = Routing::kSoftmaxGrouped,
     .shared = SharedExpert::kCounted,
     .layers = Layers::kAfterDense},
    {.model_types = "deepseek_v3 deepseek_v32 glm4_moe glm4_moe_lite glm_moe_dsa kimi_k2",
     .routing = Routing::kSigmoidGrouped,
     .shared = SharedExpert::kCounted,
     .layers = Layers::kAfterDense},
    {.model_types = "deepseek_v4",
     .routing = Routing::kSqrtSoftplus,
     .shared = SharedExpert::kOne,
     .layers = Layers::kAfterHashed,
     .expert = Expert::kClampedFp8,
     .block = ".ffn"},
    {.model_types = "gemma4_text",
     .block = "",
     .routed_only = "its router and its experts read differently normalized tokens"},
    {.model_types = "gpt_oss", .expert = Expert::kClampedBiased},
    {.model_types = "granitemoe mixtral", .block = ".block_sparse_moe"},
    {.model_types = "kimi_linear",
     .routing = Routing::kSigmoidGrouped,
     .shared = SharedExpert::kCounted,
     .layers = Layers::kAfterDense,
     .block = ".block_sparse_moe"},
    {.model_types = "llama4_text",
     .routing = Routing::kSigmoidOnInput,
     .shared = SharedExpert::kOne,
     .layers = Layers::kInterleaved,
     .block = ".feed_forward"},
    {.model_types = "minimax_m2", .routing = Routing::kSigmoid, .block = ".block_sparse_moe"},
    {.model_types = "nemotron_h",
     .routing = Routing::kSigmoidGrouped,
     .shared = SharedExpert::kOwnWidth,
     .layers = Layers::kPattern,
     .expert = Expert::kUngated,
     .block = ".mixer"},
    {.model_types = "olmoe", .routing = Routing::kSoftmax},
    {.model_types = "qwen2_moe qwen3_next",
     .routing = Routing::kSoftmax,
     .shared = SharedExpert::kGated,
     .layers = Layers::kSparseStep},
    {.model_types = "qwen3_5_moe_text", .shared = SharedExpert::kGated},
    {.model_types = "qwen3_moe", .routing = Routing::kSoftmax, .layers = Layers::kSparseStep},
    {.model_types = "qwen3_vl_moe_text", .layers = Layers::kSparseStep},
});

}  // namespace

const Family* find_family(std::string_view model_type) {
  if (model_type.find(' ') != std::string_view::npos) return nullptr;
  const std::string word = fmt::format(" {} ", model_type);
  for (const Family& family : kFamilies) {
    if (fmt::format(" {} ", family.model_types).find(word) != std::string::npos) return &family;
  }
  return nullptr;
}

std::string known_model_types() {
  std::string all;
  for (const Family& family : kFamilies) all.append(all.empty() ? "" : " ").append(family.model_types);
  return all;
}

}  // namespace moefuse::checkpoint
