#include "runtime/params.hpp"

#include <algorithm>
#include <cmath>

namespace kernship::core {
namespace {

// Rounds once, from the double, to nearest even.
std::optional<uint64_t> pack_half(double value) {
  const uint64_t sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return sign | 0x7e00;
  if (std::isinf(value)) return sign | 0x7c00;
  const double magnitude = std::fabs(value);
  if (magnitude >= 65520.0) return std::nullopt;
  const int exponent = magnitude < 0x1p-14 ? -14 : std::ilogb(magnitude);
  // The leading bit, and any carry out of the rounding, add into the exponent field.
  const auto digits = static_cast<uint64_t>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return sign | ((static_cast<uint64_t>(exponent + 14) << 10) + digits);
}

uint64_t pack_single(double value) { return std::bit_cast<uint32_t>(static_cast<float>(value)); }

}  // namespace

std::optional<uint64_t> pack_number(ParamKind kind, uint32_t bytes, Value value) {
  if (kind == ParamKind::BFloat) return pack_single(value.real()) >> 16;
  if (kind == ParamKind::Float && bytes == 2) return pack_half(value.real());
  if (kind == ParamKind::Float && bytes == 4) return pack_single(value.real());
  if (kind == ParamKind::UInt && value.bits < 0) return std::nullopt;
  if (bytes < 8) {
    const int64_t beyond = value.bits >> (bytes * 8 - (kind == ParamKind::Int ? 1 : 0));
    if (beyond != 0 && beyond != -1) return std::nullopt;
  }
  return static_cast<uint64_t>(value.bits);
}

}  // namespace kernship::core
