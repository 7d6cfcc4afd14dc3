// Arguments that fit an arbitrary op, in memory of exactly their size.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <new>

#include "op/binding.hpp"
#include "target.hpp"

namespace kernship::fuzz {

// Larger tensors and workspaces are only described, and never run on.
inline constexpr int64_t kMostBytes = 1 << 16;

class Call {
 public:
  // The choices pick each symbol's value, and each input's alignment.
  Call(const core::OpData& op, std::span<const uint8_t> choices) : choices_(choices) {
    core::Evaluator values(op.exprs, op.symbols.size());
    for (size_t s = 0; s < op.symbols.size(); ++s) values.set(s, choose(op.symbols[s]));
    values.update();
    for (const core::Input& input : op.inputs) {
      ks_layout layout{};
      layout.dtype = core::dlpack_dtype(input.dtype_code, input.dtype_bits);
      layout.ndim = static_cast<int32_t>(input.sizes.size());
      for (int32_t dim = 0; dim < layout.ndim; ++dim) {
        layout.shape[dim] = values[input.sizes[dim]].bits;
        layout.strides[dim] = values[input.strides[dim]].bits;
      }
      inputs.push_back(describe(layout));
    }
  }

  [[nodiscard]] core::Arguments arguments() const { return {inputs, scalars_}; }

  // Gives data to the inputs, and makes the outputs and the held tensors.
  // False if a tensor is too large.
  bool allocate(const core::Binding& bound) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      const int32_t twin = bound.op().inputs[i].same_as;
      if (bound.extent(i) > kMostBytes) return false;
      // A twin that claims more than the first gets memory of its own, and is refused.
      const bool shared = twin >= 0 && bound.extent(i) <= bound.extent(twin);
      inputs[i].data =
          shared ? inputs[twin].data : memory(bound.extent(i), next() / 64 * size_t{4});
    }
    for (size_t i = 0; i < bound.op().outputs.size(); ++i) {
      const ks_layout layout = bound.output_layout(i);
      if (layout.bytes > kMostBytes) return false;
      outputs.emplace_back(describe(layout)).data = memory(layout.bytes, 0);
    }
    for (const core::Held& declared : bound.op().held) {
      const int64_t bytes = core::held_bytes(declared);
      if (bytes > kMostBytes) return false;
      ks_layout layout{};
      layout.dtype = core::dlpack_dtype(declared.dtype_code, declared.dtype_bits);
      layout.ndim = static_cast<int32_t>(declared.sizes.size());
      std::ranges::copy(declared.sizes, layout.shape);
      std::ranges::copy(declared.strides, layout.strides);
      held.emplace_back(describe(layout)).data = memory(bytes, 0);
    }
    return true;
  }

  // It ends where its block does, so that a sanitizer sees a write past it.
  void* memory(size_t bytes, size_t misalignment) {
    auto* block = static_cast<uint8_t*>(::operator new(misalignment + bytes, kAligned));
    blocks_.emplace_back(block);
    std::fill_n(block, misalignment + bytes, 0x5a);
    return block + misalignment;
  }

  std::vector<DLTensor> inputs;
  std::vector<DLTensor> outputs;
  std::vector<DLTensor> held;

 private:
  static constexpr std::align_val_t kAligned{core::kAlignment};
  struct Free {
    void operator()(uint8_t* block) const { ::operator delete(block, kAligned); }
  };

  uint8_t next() { return choices_[taken_++ % choices_.size()]; }

  int64_t choose(const core::Symbol& symbol) {
    if (symbol.kind != core::SymbolKind::Size && !core::is_scalar(symbol)) return 0;
    const uint8_t choice = next();
    if (symbol.kind == core::SymbolKind::FloatScalar) {
      scalars_.push_back({1, 0, choice < 250 ? choice / 8.0 - 4 : 1e300});
      return core::Value::of(scalars_.back().float_value).bits;
    }
    const uint64_t width = static_cast<uint64_t>(symbol.max) - static_cast<uint64_t>(symbol.min);
    const int64_t value = choice == 255 || choice > width ? symbol.max : symbol.min + choice;
    if (core::is_scalar(symbol)) scalars_.push_back({0, value, 0});
    return value;
  }

  DLTensor describe(const ks_layout& layout) {
    ks_layout& kept = layouts_.emplace_back(layout);
    return {nullptr, {kDLCPU, 0}, kept.ndim, kept.dtype, kept.shape, kept.strides, 0};
  }

  std::span<const uint8_t> choices_;
  size_t taken_ = 0;
  std::vector<ks_scalar> scalars_;
  std::deque<ks_layout> layouts_;
  std::vector<std::unique_ptr<uint8_t, Free>> blocks_;
};

}  // namespace kernship::fuzz
