#include "emulation/host_matrices.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "runtime/params.hpp"

namespace kernship::core {
namespace {

using enum MatrixType;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <typename T>
T read(const void* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <typename T>
void write(void* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

double from_half(uint32_t bits) {
  const int exponent = static_cast<int>(bits >> 10) & 31;
  const uint32_t digits = bits & 1023;
  const double special = digits == 0 ? kInfinity : kNan;
  const double finite = std::ldexp(exponent == 0 ? 2 * digits : 1024 + digits, exponent - 25);
  return (exponent == 31 ? special : finite) * (bits >= 0x8000 ? -1 : 1);
}

// Its exponent is one bit shorter than a half's, and it has no infinity.
double from_e4m3(uint32_t bits) {
  return (bits & 127) == 127 ? kNan : 256 * from_half((bits & 128) << 8 | (bits & 127) << 7);
}

// The bits of the nearest float whose low `dropped` bits are zero.
uint32_t shortened(float value, int dropped) {
  if (std::isnan(value)) return 0x7fc00000;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped << dropped;
}

void write_number(MatrixType type, void* at, double value) {
  const auto single = static_cast<float>(value);
  switch (type) {
    case Float64: write(at, value); break;
    case Float32: write(at, single); break;
    case BFloat16: write<uint16_t>(at, shortened(single, 16) >> 16); break;
    case Float16:
      write<uint16_t>(
          at, pack_float(ParamKind::Float, 2, single).value_or(value < 0 ? 0xfc00 : 0x7c00));
      break;
    default: write(at, static_cast<int32_t>(static_cast<int64_t>(value)));
  }
}

std::byte* element(const HostMatrix& matrix, int64_t batch, int64_t row, int64_t column) {
  const int64_t within =
      matrix.transposed ? column + row * matrix.leading : row + column * matrix.leading;
  return matrix.data + (batch * matrix.batch_stride + within) * bytes_of_one(matrix.type);
}

void compute_batch(const HostProduct& product, int64_t batch, double factor) {
  const auto& [a, b, c, d] = std::tie(product.a, product.b, product.c, product.d);
  const auto operand = [&](const HostMatrix& matrix, int64_t row, int64_t column) -> double {
    const double value = read_number(matrix.type, element(matrix, batch, row, column));
    return product.tf32 ? std::bit_cast<float>(shortened(static_cast<float>(value), 13)) : value;
  };
  const int64_t depth = a.used_columns();
  std::vector<double> right(depth * d.columns);
  for (int64_t i = 0; i < std::ssize(right); ++i) right[i] = operand(b, i % depth, i / depth);
  std::vector<double> left(depth);
  for (int64_t row = 0; row < d.rows; ++row) {
    for (int64_t k = 0; k < depth; ++k) left[k] = operand(a, row, k);
    for (int64_t column = 0; column < d.columns; ++column) {
      double total =
          factor * std::transform_reduce(left.begin(), left.end(), &right[column * depth], 0.0);
      if (product.beta != 0) {
        total += product.beta * read_number(c.type, element(c, batch, row, column));
      }
      if (product.bias != nullptr) {
        total += read_number(d.type, product.bias + row * bytes_of_one(d.type));
      }
      write_number(d.type, element(d, batch, row, column), total);
    }
  }
}

}  // namespace

int64_t bytes_of_one(MatrixType type) {
  switch (type) {
    case Float64: return 8;
    case Float32:
    case Int32: return 4;
    case Float16:
    case BFloat16: return 2;
    default: return 1;
  }
}

double read_number(MatrixType type, const void* at) {
  switch (type) {
    case Float64: return read<double>(at);
    case Float32: return read<float>(at);
    case Float16: return from_half(read<uint16_t>(at));
    case BFloat16: return std::bit_cast<float>(uint32_t{read<uint16_t>(at)} << 16);
    case E4M3: return from_e4m3(read<uint8_t>(at));
    case E5M2: return from_half(uint32_t{read<uint8_t>(at)} << 8);
    case Int8: return read<int8_t>(at);
    default: return read<int32_t>(at);
  }
}

void compute(const HostProduct& product) {
  double factor = product.alpha;
  for (const std::byte* scale : {product.scale_a, product.scale_b}) {
    if (scale != nullptr) factor *= read_number(Float32, scale);
  }
  for (int64_t batch = 0; batch < product.d.batches; ++batch) compute_batch(product, batch, factor);
}

}  // namespace kernship::core
