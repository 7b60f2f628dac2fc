#include "reference/weights.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numeric>

#include "reference/numbers.hpp"

namespace moefuse::reference {
namespace {

constexpr std::array<double, 16> kE2M1Values{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
constexpr std::array<double, 8> kNf3Levels{-1, -0.6047, -0.3563, -0.1275, 0.1275, 0.3563, 0.6047, 1};
constexpr int kNf3Group = 32;

double dot(std::span<const double> a, std::span<const double> b) {
  std::array<double, 8> sums{};  // independent sums, which the compiler can keep in vector registers
  std::size_t i = 0;
  for (; i + sums.size() <= a.size(); i += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < a.size(); ++i) sums[0] += a[i] * b[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

DType scale_byte_type(Format format) {
  return format == Format::kNVFP4 || format == Format::kNF3 ? DType::kE4M3 : DType::kE8M0;
}

}  // namespace

Weights::Weights(const Quantized& all, std::int64_t expert)
    : all_(all),
      data_(pick(all.data, expert), DType::kE4M3),
      scales_(pick(all.scales, expert), scale_byte_type(all.format)),
      global_scale_(HostTensor(pick(all.global_scale, expert)).value_or(0, 1)) {}

const std::uint8_t* Weights::row_bytes(std::int64_t row) const {
  return static_cast<const std::uint8_t*>(data_.view().data) + row * data_.view().strides[1];
}

double Weights::scale(std::int64_t row, std::int64_t col) const {
  if (all_.scale_layout == ScaleLayout::kPlain) return scales_(0, row, col);
  const std::int64_t cols = scales_.view().shape[2];
  const std::int64_t tile = row / 128 * (cols / 4) + col / 4;
  const std::int64_t index = tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + col % 4;
  return scales_(0, index / cols, index % cols);
}

void Weights::apply_scales(std::int64_t row, std::int64_t block_rows, std::int64_t block_cols,
                           std::span<double> out) const {
  const Origin& origin = all_.origin;
  const std::int64_t scale_row = (origin.row + row * origin.row_step) / block_rows;
  std::int64_t col = 0;
  for (std::int64_t block = origin.col / block_cols; col < std::ssize(out); ++block) {
    const double factor = scale(scale_row, block) * global_scale_;
    const std::int64_t end = std::min((block + 1) * block_cols - origin.col, std::ssize(out));
    for (; col < end; ++col) out[col] *= factor;
  }
}

// The low nibble comes first.
void Weights::decode_e2m1(std::int64_t row, std::span<double> out) const {
  const std::uint8_t* bytes = row_bytes(row);
  const std::int64_t stride = data_.view().strides[2];
  for (std::int64_t i = 0; i < std::ssize(out) / 2; ++i) {
    const std::uint8_t pair = bytes[i * stride];
    out[2 * i] = kE2M1Values[pair % 16];
    out[2 * i + 1] = kE2M1Values[pair / 16];
  }
}

// Eight codes fill a little-endian word of three bytes. Both the level and its product with the scale round to BF16.
void Weights::decode_nf3(std::int64_t row, std::span<double> out) const {
  const std::uint8_t* bytes = row_bytes(row);
  const auto byte = [&](std::int64_t i) -> std::uint32_t { return bytes[i * data_.view().strides[2]]; };
  const Origin& origin = all_.origin;
  std::array<double, kNf3Levels.size()> values{};
  for (std::int64_t col = 0; col < std::ssize(out); col += 8) {
    if (col % kNf3Group == 0) {
      const double factor = scale(origin.row + row * origin.row_step, (origin.col + col) / kNf3Group);
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = kBf16.round(kBf16.round(kNf3Levels[i]) * factor);
    }
    if (all_.unpacked_codes) {
      for (int i = 0; i < 8; ++i) out[col + i] = values[byte(col + i) % 8];
    } else {
      const std::int64_t first = col / 8 * 3;
      const std::uint32_t word = byte(first) | byte(first + 1) << 8 | byte(first + 2) << 16;
      for (int i = 0; i < 8; ++i) out[col + i] = values[(word >> (3 * i)) % 8];
    }
  }
}

void Weights::decode_row(std::int64_t row, std::span<double> out) const {
  switch (all_.format) {
    case Format::kBF16:
    case Format::kF16: return data_.read_row(0, row, out);
    case Format::kFP8:
      data_.read_row(0, row, out);
      return apply_scales(row, all_.block.rows, all_.block.cols == 0 ? all_.origin.col + cols() : all_.block.cols, out);
    case Format::kMXFP4: decode_e2m1(row, out); return apply_scales(row, 1, 32, out);
    case Format::kNVFP4: decode_e2m1(row, out); return apply_scales(row, 1, 16, out);
    case Format::kNF3: return decode_nf3(row, out);
  }
}

Matrix Weights::multiply(const Matrix& x) const {
  constexpr std::int64_t kRowsAtOnce = 8;
  Matrix product(x.rows(), rows());
  // Threads of the enclosing team that have no expert of their own left take these tasks.
#pragma omp taskloop default(shared) num_tasks(32) if (x.rows() * rows() * cols() > (1 << 20))
  for (std::int64_t first = 0; first < rows(); first += kRowsAtOnce) {
    Matrix decoded(std::min(kRowsAtOnce, rows() - first), cols());
    for (std::int64_t n = 0; n < decoded.rows(); ++n) decode_row(first + n, decoded[n]);
    for (std::int64_t token = 0; token < x.rows(); ++token) {
      for (std::int64_t n = 0; n < decoded.rows(); ++n) product[token][first + n] = dot(x[token], decoded[n]);
    }
  }
  return product;
}

std::vector<double> Weights::column_norms() const {
  std::vector<double> norms(cols());
  std::vector<double> decoded(cols());
  for (std::int64_t row = 0; row < rows(); ++row) {
    decode_row(row, decoded);
    for (std::size_t col = 0; col < norms.size(); ++col) norms[col] += decoded[col] * decoded[col];
  }
  for (double& norm : norms) norm = std::sqrt(norm);
  return norms;
}

Matrix dequantize(const Quantized& weights, std::int64_t expert) {
  const Weights source(weights, expert);
  Matrix matrix(source.rows(), source.cols());
  for (std::int64_t row = 0; row < matrix.rows(); ++row) source.decode_row(row, matrix[row]);
  return matrix;
}

}  // namespace moefuse::reference
