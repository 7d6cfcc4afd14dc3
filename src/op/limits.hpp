// What an op may hold. docs/safety.md lists these; each is far above what capture produces.
#pragma once

#include <cstddef>

namespace kernship::core {

inline constexpr size_t kMaxPayload = size_t{1} << 30;
inline constexpr size_t kMaxTables = size_t{1} << 22;
inline constexpr size_t kMaxExprs = size_t{1} << 20;
inline constexpr size_t kMaxAlternatives = size_t{1} << 18;  // over all steps
inline constexpr size_t kMaxSteps = size_t{1} << 18;         // over all variants
inline constexpr size_t kMaxVariants = 16384;
inline constexpr size_t kMaxBinaries = 65536;
inline constexpr size_t kMaxSymbols = 8192;
inline constexpr size_t kMaxTensors = 4096;
inline constexpr size_t kMaxHeld = size_t{1} << 18;
inline constexpr size_t kMaxArchs = 64;
inline constexpr size_t kMaxNameBytes = 65536;   // a template's mangled name can be very long
inline constexpr size_t kMaxParamBytes = 32764;  // of one launch; CUDA's limit
inline constexpr size_t kMaxAllParamBytes = size_t{1} << 28;  // which each context allocates

// Text is cut off past these. One name or operand can be mentioned any number of times.
inline constexpr size_t kMaxExprText = 4096;  // of the names in one expression
inline constexpr size_t kMaxMessageList = 16384;
inline constexpr size_t kMaxListing = size_t{1} << 24;

}  // namespace kernship::core
