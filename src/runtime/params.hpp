#pragma once

#include <cstdint>
#include <optional>

#include "op/expr.hpp"

namespace kernship::core {

// The bits of a numeric kernel parameter in the low bytes, or nothing if the value does not fit.
std::optional<uint64_t> pack_number(ParamKind kind, uint32_t bytes, Value value);

}  // namespace kernship::core
