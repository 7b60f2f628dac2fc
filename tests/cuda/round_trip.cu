#include <algorithm>
#include <cstddef>
#include <tuple>
#include <vector>

#include "cuda/experts/codecs/list.cuh"
#include "cuda/experts/pack_kernel.cuh"
#include "cuda/round_trip.hpp"

namespace moefuse::test {
namespace {

using cuda::kUnitSteps;
using cuda::kWarpgroupThreads;

template <class Codec>
class RoundTrip {
 public:
  explicit RoundTrip(const formats::Matrix& weights)
      : params_{.sources = {weights, weights}}, result_(static_cast<std::size_t>(weights.rows) * weights.cols) {}

  std::vector<float> run() {
    const formats::Matrix& weights = params_.sources[0];
    for (int strip = 0; strip < 2 * cuda::ceil_div(weights.rows, 2 * cuda::kStripRows); ++strip) {
      for (int col = 0; col < weights.cols; col += Codec::kUnitCols) {
        for (int t = 0; t < kWarpgroupThreads; ++t) Codec::encode(rows_of(strip, col, t), t, unit_);
        for (int t = 0; t < kWarpgroupThreads; ++t) decode(rows_of(strip, col, t), t);
      }
    }
    return result_;
  }

 private:
  using Rows = cuda::ThreadRows<typename Codec::Traits>;

  [[nodiscard]] Rows rows_of(int strip, int first_col, int t) const {
    Rows rows = cuda::thread_rows<typename Codec::Traits>(params_, 0, strip, t);
    for (int half = 0; half < 2; ++half) {
      rows.top_scale[half] = 0;
      for (int col = 0; col < params_.sources[0].cols; col += 32) {
        rows.top_scale[half] = std::max(rows.top_scale[half], rows.scale(half, col));
      }
    }
    rows.first_col = first_col;
    return rows;
  }

  void decode(const Rows& rows, int t) {
    cuda::Fragments operands;
    Codec::decode(Codec::load(unit_, t), operands);
    float2 unit_scales = {1, 1};
    if constexpr (Codec::kUnitScales) unit_scales = Codec::unit_scales(unit_, t);
    for (int step = 0; step < kUnitSteps; ++step) {
      for (int reg = 0; reg < 4; ++reg) {
        const int half = reg % 2;
        const float scale = (half == 0 ? unit_scales.x : unit_scales.y) * Codec::row_scale(rows, half);
        for (int i = 0; i < Codec::kPerRegister; ++i) {
          const int col = Codec::col_of(t, step, reg, i);
          if (!rows.holds(half, col)) continue;
          result_.at((rows.row[half] * params_.sources[0].cols) + rows.first_col + col) =
              formats::load_float(&operands[step][reg], Codec::kOperand, i) * scale;
        }
      }
    }
  }

  cuda::PackParams params_;
  std::vector<float> result_;
  alignas(16) std::byte unit_[Codec::kUnitBytes] = {};
};

template <class... Codec>
std::vector<std::vector<float>> round_trips(const formats::Matrix& weights, const std::tuple<Codec...>* /*list*/) {
  std::vector<std::vector<float>> results;
  ((Codec::Traits::kFormat == weights.format ? results.push_back(RoundTrip<Codec>(weights).run()) : void()), ...);
  return results;
}

}  // namespace

std::vector<std::vector<float>> round_trips(const formats::Matrix& weights) {
  return round_trips(weights, static_cast<const cuda::Codecs*>(nullptr));
}

}  // namespace moefuse::test
