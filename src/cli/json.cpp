#include "cli/json.hpp"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/text.hpp"

namespace moefuse::cli {
namespace {

using Json = nlohmann::ordered_json;

// The shortest decimal that reads back as this float: 1.702, not 1.7020000219345093.
double decimal(float value) { return std::stod(fmt::format("{}", value)); }

Json reason(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json describe(const BankInfo& bank) {
  const ExpertsConfig& config = bank.config;
  return {{"format", to_string(config.format)},
          {"precision", to_string(config.precision())},
          {"experts", config.experts},
          {"intermediate", config.intermediate},
          {"bias", config.has_bias},
          {"shared", bank.shared},
          {"bytes", bank.bytes}};
}

Json describe(const LayerInfo& layer) {
  const RouterConfig& router = layer.router;
  Json banks = Json::array();
  for (const BankInfo& bank : layer.banks) banks.push_back(describe(bank));
  return {{"index", layer.index},
          {"router",
           {{"top_k", router.top_k},
            {"scoring", to_string(router.scoring)},
            {"groups", router.groups},
            {"top_groups", router.top_groups},
            {"normalize", router.normalize},
            {"scale", decimal(router.scale)},
            {"bias", layer.router_bias},
            {"hash_routed", layer.hash_routed}}},
          {"shared_gate", layer.shared_gate},
          {"banks", banks},
          {"bytes", layer.bytes}};
}

}  // namespace

std::string json_text(const Subject& subject, const Measurement& measurement) {
  const Work& work = measurement.work;
  const std::optional<Verdict>& verdict = measurement.verdict;
  const Json cell = {{"shape", subject.name},
                     {"format", subject.format_names()},
                     {"precision", to_string(subject.config().precision())},
                     {"tokens", measurement.tokens},
                     {"us", measurement.us},
                     {"floor_us", subject.device().is_cuda() ? Json(work.floor_us) : Json()},
                     {"bytes", std::llround(work.bytes)},
                     {"flops", std::llround(work.flops)},
                     {"error", verdict ? Json(verdict->comparison.whole) : Json()},
                     {"passed", verdict ? Json(verdict->comparison.passed) : Json()},
                     {"device", device_name(subject.device())}};
  return cell.dump();
}

std::string json_text(const ModelInfo& info) {
  const Activation& activation = info.activation;
  Json layers = Json::array();
  for (const LayerInfo& layer : info.layers) layers.push_back(describe(layer));
  const Json model = {{"family", info.family},
                      {"quantization", info.quantization},
                      {"total_layers", info.total_layers},
                      {"hidden", info.hidden},
                      {"intermediate", info.intermediate},
                      {"experts", info.experts},
                      {"shared_intermediate", info.shared_intermediate},
                      {"activation",
                       {{"kind", activation_name(activation.kind)},
                        {"alpha", decimal(activation.alpha)},
                        {"beta", decimal(activation.beta)},
                        {"limit", decimal(activation.limit)}}},
                      {"routed_only", reason(info.routed_only)},
                      {"unsupported", reason(info.unsupported)},
                      {"layers", layers}};
  return model.dump(2);
}

}  // namespace moefuse::cli
