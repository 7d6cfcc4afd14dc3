#pragma once

#include <kernship/kernship.h>

#include <compare>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "op_generated.h"

namespace kernship::core {

using fb::Access;
using fb::Dim3;
using fb::Expr;
using fb::ExprKind;
using fb::ParamKind;
using fb::Pointer;
using fb::StepKind;
using fb::SymbolKind;
using Alternative = fb::AlternativeT;
using Binary = fb::BinaryT;
using Held = fb::HeldT;
using Input = fb::InputT;
using OpData = fb::OpT;
using Output = fb::OutputT;
using Param = fb::ParamT;
using Step = fb::StepT;
using Symbol = fb::SymbolT;
using TensorMap = fb::TensorMapT;
using Variant = fb::VariantT;

// The newest version. An op is written in the oldest one that can hold it.
inline constexpr uint32_t kFormatVersion = 2;
inline constexpr size_t kHeaderBytes = 32;

// Temporaries start on this boundary, and Address symbols are taken modulo it.
inline constexpr int64_t kAlignment = 256;

struct Digest {
  uint64_t high = 0;
  uint64_t low = 0;
  static Digest of(std::span<const uint8_t> bytes);
  [[nodiscard]] std::string hex() const;
  auto operator<=>(const Digest&) const = default;
};

// An op that has passed verification. Everything downstream indexes it without further checks.
class Op {
 public:
  static std::shared_ptr<const Op> parse(std::span<const uint8_t> bytes);
  static std::shared_ptr<const Op> build(const OpData& data);
  // The size of the whole op that starts with these bytes. Throws if no op that can be read does.
  static size_t promised_size(std::span<const uint8_t> start);

  [[nodiscard]] const OpData& data() const { return data_; }
  [[nodiscard]] std::vector<uint8_t> serialize() const;

 private:
  OpData data_;
};

// Throws KS_BAD_OP unless every index, type and limit in `op` is sound.
void verify(const OpData& op);

// Whether any launch takes the random state.
bool is_random(const OpData& op);

// Whether any output is a view of another or of a held tensor. Only ops of kernship.jit have such
// outputs.
bool views_outputs(const OpData& op);

// Throws KS_UNSUPPORTED for such an op, in a host whose outputs are separate buffers.
void require_separate_outputs(const OpData& op);

// Throws KS_UNSUPPORTED for an op with weights or state, in a host that cannot bind them.
void require_nothing_held(const OpData& op);

// The bytes of a held tensor, or -1 if it is not dense or its size overflows.
int64_t held_bytes(const Held& held);

std::string dtype_name(uint8_t code, uint8_t bits);

// DLPack describes a byte of 4-bit floats as two lanes.
inline DLDataType dlpack_dtype(uint8_t code, uint8_t bits) {
  return code == kDLFloat4_e2m1fn && bits == 8 ? DLDataType{code, 4, 2} : DLDataType{code, bits, 1};
}

inline int element_bytes(DLDataType dtype) { return dtype.bits * dtype.lanes / 8; }

inline bool is_scalar(const Symbol& symbol) {
  return symbol.kind == SymbolKind::IntScalar || symbol.kind == SymbolKind::FloatScalar;
}

inline size_t first_held(const OpData& op) { return op.inputs.size() + op.outputs.size(); }
inline size_t first_temporary(const OpData& op) { return first_held(op) + op.held.size(); }

// The name of an input, an output or a held tensor.
inline const std::string& tensor_name(const OpData& op, size_t buffer) {
  const size_t inputs = op.inputs.size();
  if (buffer >= first_held(op)) return op.held[buffer - first_held(op)].name;
  return buffer < inputs ? op.inputs[buffer].name : op.outputs[buffer - inputs].name;
}

}  // namespace kernship::core
