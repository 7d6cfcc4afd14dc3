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

std::optional<uint64_t> pack_float(ParamKind kind, uint32_t bytes, double value) {
  if (kind == ParamKind::BFloat) return pack_single(value) >> 16;
  if (bytes == 2) return pack_half(value);
  return bytes == 4 ? pack_single(value) : std::bit_cast<uint64_t>(value);
}

}  // namespace kernship::core
