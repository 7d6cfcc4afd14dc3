#pragma once

#include <string>

#include "op/op.hpp"

namespace kernship::core {

// Signature, guards, steps and binaries, for a person to read.
std::string listing(const OpData& op);

std::string buffer_name(const OpData& op, size_t buffer);
// With the user's line, for messages.
std::string step_name(const Step& step);

std::string held_text(const Held& held);
std::string shape_text(const OpData& op, const std::vector<uint32_t>& exprs);

}  // namespace kernship::core
