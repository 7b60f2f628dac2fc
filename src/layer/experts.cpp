// Builds a bank and packs weights into it.
#include "moefuse/experts.hpp"

#include <cstdint>

#include "backend/backend.hpp"
#include "layer/checks.hpp"
#include "layer/config.hpp"
#include "layer/overlap.hpp"
#include "layer/staging.hpp"
#include "layer/weights.hpp"

namespace moefuse {
namespace {

// CPU allocators commonly stop at a cache line, which is all that the CPU back end needs.
std::int64_t packed_alignment(Device device) { return device.is_cuda() ? backend::kAlignment : 64; }

MutableView checked_packed(const ExpertsConfig& config, MutableView packed) {
  const auto bytes = static_cast<std::int64_t>(packed_bytes(config, packed.device));
  layer::check_tensor("packed", packed, {DType::kU8}, {{"E", config.experts}, {"packed_bytes", bytes}}, packed.device);
  packed.strides[0] = layer::writable_rows("packed", packed).stride;
  const std::int64_t alignment = packed_alignment(packed.device);
  if (reinterpret_cast<std::intptr_t>(packed.data) % alignment != 0 || packed.strides[0] % alignment != 0) {
    layer::refuse("packed starts at {} with rows {} bytes apart, but each row must start at a multiple of {} bytes",
                  packed.data, packed.strides[0], alignment);
  }
  return packed;
}

// Everything that can be refused without reading an element is refused before the bank takes memory.
ExpertsConfig checked_config(const ExpertWeights& weights, const ExpertsOptions& options) {
  const ExpertsConfig config = ExpertsConfig::of(weights, options);
  layer::check_config(config);
  layer::describe_weights(weights, config);
  return config;
}

}  // namespace

Experts::Experts(const ExpertWeights& weights, const ExpertsOptions& options, Stream stream)
    : Experts(checked_config(weights, options), weights.up.data.device) {
  load(0, weights, stream);
}

Experts::Experts(const ExpertsConfig& config, Device device)
    : config_(config),
      storage_(DType::kU8, {config.experts, static_cast<std::int64_t>(packed_bytes(config, device))}, device),
      packed_(storage_.view()) {}

Experts::Experts(const ExpertsConfig& config, const MutableView& packed)
    : config_(config), packed_(checked_packed(config, packed)) {}

void Experts::load(int first_expert, const ExpertWeights& weights, Stream stream) {
  const int count = layer::describe_weights(weights, config_).up.experts;
  if (first_expert < 0 || first_expert > config_.experts - count) {
    layer::refuse("cannot load {} experts from first_expert {}: the bank has {}", count, first_expert, config_.experts);
  }
  if (count == 0) return;
  const layer::OverlapCheck overlap("packed", packed_.slice(0, first_expert, count));
  layer::for_each_tensor(weights, [&](std::string_view name, const TensorView& view) { overlap.reads(name, view); });
  const backend::Queue queue{device(), stream};
  layer::check_vector_values(weights, config_, first_expert, queue);

  layer::Staging staging(weights, queue);
  // Every batch is checked before any is packed. Packing runs backwards, from the batch that is still staged.
  for (int batch = 0; batch < staging.batches(); ++batch) {
    const int first = first_expert + staging.first_expert(batch);
    layer::check_matrix_values(layer::describe_weights(staging.fetch(batch), config_), first, queue);
  }
  for (int batch = staging.batches() - 1; batch >= 0; --batch) {
    backend::PackCall call = layer::describe_weights(staging.fetch(batch), config_);
    call.packed_stride = packed_.strides[0];
    call.packed =
        static_cast<std::byte*>(packed_.data) + (first_expert + staging.first_expert(batch)) * call.packed_stride;
    backend::experts_on(device()).pack(call, queue);
  }
  synchronize(device(), stream);
}

}  // namespace moefuse
