// Matches a call's arguments against an op's signature and evaluates the op's expressions.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "op/error.hpp"
#include "op/expr.hpp"
#include "op/op.hpp"

namespace kernship::core {

struct Arguments {
  std::span<const DLTensor> tensors;
  std::span<const ks_scalar> scalars;
};

inline uint64_t address_of(const DLTensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
}

// Allocates only when constructed. Evaluation is skipped while no symbol changes.
class Binding {
 public:
  explicit Binding(std::shared_ptr<const Op> op);

  void set_device(int64_t arch, int64_t multiprocessors);

  // Throws KS_BAD_ARGUMENT unless the arguments fit the signature. Without `outputs`, their
  // addresses keep the values of the previous call; only a launch's guards can depend on them.
  void bind(const Arguments& arguments, std::span<const DLTensor> outputs = {});
  void check_output(size_t index, const DLTensor& tensor) const;

  // Changes whenever the expressions were evaluated anew.
  [[nodiscard]] uint64_t generation() const { return generation_; }

  [[nodiscard]] const Variant& variant() const;
  [[nodiscard]] ks_layout output_layout(size_t index) const;
  // From a tensor's first element to the end of its last; `buffer` is an input or an output.
  [[nodiscard]] int64_t extent(size_t buffer) const { return extents_[buffer]; }

  [[nodiscard]] bool holds(uint32_t guard) const { return values_[guard].holds(); }
  [[nodiscard]] Value value(uint32_t expr) const {
    if (!values_[expr].valid) refuse(expr_text(op(), expr), " overflows or is undefined");
    return values_[expr];
  }
  [[nodiscard]] int64_t integer(uint32_t expr) const { return value(expr).bits; }

  [[nodiscard]] const OpData& op() const { return op_->data(); }

  template <typename... Parts>
  [[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) const {
    fail(KS_BAD_ARGUMENT, op().name, ": ", parts..., where());
  }

 private:
  // Where a symbol's value comes from.
  struct Source {
    uint32_t argument = 0;
    uint32_t dim = 0;
    bool stride = false;
  };

  template <typename Tensor>
  void check_type(const Tensor& declared, const DLTensor& given) const;
  template <typename Tensor>
  void check_layout(const Tensor& declared, const DLTensor& given) const;
  template <typename Tensor>
  [[nodiscard]] int64_t measure(const Tensor& declared) const;
  [[nodiscard]] int64_t read_size(const Symbol& symbol, Source source,
                                  const DLTensor& tensor) const;
  [[nodiscard]] int64_t read_scalar(const Symbol& symbol, const ks_scalar& scalar) const;
  [[nodiscard]] std::string where() const;

  std::shared_ptr<const Op> op_;
  std::vector<Source> sources_;
  size_t num_scalars_ = 0;
  std::vector<int64_t> symbols_;
  std::vector<Value> values_;
  std::vector<int64_t> extents_;
  bool stale_ = true;
  uint64_t generation_ = 0;
};

}  // namespace kernship::core
