#pragma once

#include <cstdint>
#include <optional>

#include "op/expr.hpp"

namespace kernship::core {

std::optional<uint64_t> pack_float(ParamKind kind, uint32_t bytes, double value);

// The bits of a numeric kernel parameter in the low bytes, or nothing if the value does not fit.
inline std::optional<uint64_t> pack_number(ParamKind kind, uint32_t bytes, Value value) {
  if (kind != ParamKind::Int && kind != ParamKind::UInt)
    return pack_float(kind, bytes, value.real());
  if (kind == ParamKind::UInt && value.bits < 0) return std::nullopt;
  if (bytes < 8) {
    const int64_t beyond = value.bits >> (bytes * 8 - (kind == ParamKind::Int ? 1 : 0));
    if (beyond != 0 && beyond != -1) return std::nullopt;
  }
  return static_cast<uint64_t>(value.bits);
}

}  // namespace kernship::core
