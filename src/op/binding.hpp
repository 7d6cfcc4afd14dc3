// Matches a call's arguments against an op's signature and evaluates the op's expressions.
#pragma once

#include <memory>
#include <optional>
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
  Binding(const Binding&) = delete;
  Binding& operator=(const Binding&) = delete;

  void set_device(int64_t arch, int64_t device_arch, int64_t multiprocessors);

  // Throws KS_BAD_ARGUMENT unless the arguments fit the signature. Without `outputs`, their
  // addresses count as aligned; neither the variant nor the workspace can depend on them.
  void bind(const Arguments& arguments, std::span<const DLTensor> outputs = {}) {
    match(arguments, outputs, true);
  }
  // Whether `bind` and `variant` would both succeed, in which case the arguments are bound. For a
  // host that picks among ops, to which an exception would cost more than a launch.
  [[nodiscard]] bool accepts(const Arguments& arguments);
  // Takes the addresses alone, of inputs that are bound already and of their outputs.
  void place(std::span<const DLTensor> inputs, std::span<const DLTensor> outputs);
  // `buffer` counts the inputs too.
  void check_output(size_t buffer, const DLTensor& tensor) const {
    check_type(tensors_[buffer], tensor, true);
    check_layout(tensors_[buffer], tensor, true);
  }

  // Changes whenever the expressions were evaluated anew.
  [[nodiscard]] uint64_t generation() const { return generation_; }

  // The index of the first variant whose guard holds, or the number of variants if there is none.
  [[nodiscard]] size_t first_that_holds() const;
  // The same, but throws if there is no such variant or if it refuses the call.
  [[nodiscard]] size_t variant() const;
  [[nodiscard]] ks_layout output_layout(size_t index) const;
  // From a tensor's first element to the end of its last; `buffer` is no temporary.
  [[nodiscard]] int64_t extent(size_t buffer) const {
    return buffer < num_passed_ ? tensors_[buffer].extent : held_bytes_[buffer - num_passed_];
  }
  [[nodiscard]] int64_t symbol(size_t index) const { return values_.symbol(index); }

  [[nodiscard]] bool varies(uint32_t expr) const { return values_.varies(expr); }
  [[nodiscard]] std::optional<int64_t> constant(uint32_t expr) const {
    return varies(expr) || !values_[expr].valid ? std::nullopt : std::optional(values_[expr].bits);
  }
  [[nodiscard]] bool holds(uint32_t guard) const { return values_[guard].holds(); }
  [[nodiscard]] bool defined(uint32_t expr) const { return values_[expr].valid; }
  [[nodiscard]] Value value(uint32_t expr) const {
    if (!values_[expr].valid) refuse_undefined(expr);
    return values_[expr];
  }
  [[nodiscard]] int64_t integer(uint32_t expr) const { return value(expr).bits; }

  [[nodiscard]] const OpData& op() const { return op_->data(); }

  template <typename... Parts>
  [[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) const {
    fail(KS_BAD_ARGUMENT, op().name, ": ", parts..., where());
  }

 private:
  // Where a symbol's value comes from, and its range.
  struct Source {
    uint32_t symbol = 0;
    uint32_t argument = 0;
    uint32_t dim = 0;
    bool stride = false;
    int64_t min = 0;
    int64_t max = 0;
  };

  struct Dim {
    const Value* size;
    const Value* stride;
  };

  // An input or an output. A call that fits reads nothing of the op itself.
  struct Tensor {
    DLDataType dtype;
    int32_t rank;
    int64_t extent;  // -1 if a size or a stride is undefined or negative, or the whole overflows
    std::vector<Dim> dims;  // innermost first
    const std::string& name;
    const std::vector<uint32_t>& sizes;
    const std::vector<uint32_t>& strides;
  };

  // Where something does not fit, these throw if `loud`, and otherwise return false.
  bool match(const Arguments& arguments, std::span<const DLTensor> outputs, bool loud);

  bool check_type(const Tensor& declared, const DLTensor& given, bool loud) const {
    const bool fits =
        std::bit_cast<uint32_t>(given.dtype) == std::bit_cast<uint32_t>(declared.dtype) &&
        given.ndim == declared.rank && (given.shape != nullptr || given.ndim == 0);
    if (!fits && loud) refuse_type(declared, given);
    return fits;
  }

  bool check_layout(const Tensor& declared, const DLTensor& given, bool loud) const {
    return matches_exactly(declared, given) || review_layout(declared, given, loud);
  }

  bool read_size(const Source& source, const DLTensor& tensor, bool loud);
  bool read_scalar(uint32_t index, const ks_scalar& scalar, bool loud);

  // Compares bits alone, since an undefined size or stride shows in the extent.
  static bool matches_exactly(const Tensor& declared, const DLTensor& given) {
    int64_t index = declared.rank;
    uint64_t dense = 1;
    for (const Dim& dim : declared.dims) {
      const int64_t size = given.shape[--index];
      const int64_t stride =
          given.strides == nullptr ? static_cast<int64_t>(dense) : given.strides[index];
      if (size != dim.size->bits || (stride != dim.stride->bits && size != 1)) return false;
      dense *= size;
    }
    return declared.extent >= 0;
  }

  [[noreturn, gnu::cold]] void refuse_undefined(uint32_t expr) const;
  // Past the last index, none has a guard that holds.
  [[noreturn, gnu::cold]] void refuse_variant(size_t index) const;
  [[noreturn, gnu::cold]] void refuse_type(const Tensor& declared, const DLTensor& given) const;
  // True if the tensor differs only where no element is reached.
  [[gnu::cold]] bool review_layout(const Tensor& declared, const DLTensor& given, bool loud) const;
  [[nodiscard]] static int64_t measure(const Tensor& tensor);
  [[nodiscard]] std::string where() const;

  std::shared_ptr<const Op> op_;
  size_t num_inputs_;
  size_t num_passed_;  // inputs and outputs
  Evaluator values_;
  std::vector<Tensor> tensors_;
  std::vector<int64_t> held_bytes_;
  std::vector<Source> sizes_;
  std::vector<Source> addresses_;
  std::vector<uint32_t> scalars_;  // their symbols
  uint64_t generation_ = 0;
};

}  // namespace kernship::core
