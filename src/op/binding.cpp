#include "op/binding.hpp"

#include <algorithm>

#include "op/limits.hpp"
#include "op/listing.hpp"
#include "op/text.hpp"

namespace kernship::core {
namespace {

std::span<const int64_t> shape_of(const DLTensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}

int64_t stride_of(const DLTensor& tensor, size_t dim) {
  if (tensor.strides != nullptr) return tensor.strides[dim];
  uint64_t stride = 1;
  for (const int64_t size : shape_of(tensor).subspan(dim + 1)) stride *= size;
  return static_cast<int64_t>(stride);
}

std::string dtype_text(DLDataType type) {
  return dtype_name(type.code, type.bits) + (type.lanes == 1 ? "" : cat("x", type.lanes));
}

std::string numbers_text(std::span<const int64_t> numbers) {
  return cat("[", join(numbers, ", ", std::identity{}), "]");
}

}  // namespace

Binding::Binding(std::shared_ptr<const Op> op)
    : op_(std::move(op)),
      num_inputs_(op_->data().inputs.size()),
      num_passed_(first_held(op_->data())),
      values_(op_->data().exprs, op_->data().symbols.size()) {
  const OpData& data = op_->data();
  const auto declare = [&](const auto& tensor) {
    std::vector<Dim> dims;
    for (size_t dim = tensor.sizes.size(); dim-- > 0;) {
      dims.push_back({&values_[tensor.sizes[dim]], &values_[tensor.strides[dim]]});
    }
    const DLDataType dtype = dlpack_dtype(tensor.dtype_code, tensor.dtype_bits);
    const auto rank = static_cast<int32_t>(dims.size());
    tensors_.push_back(
        {dtype, rank, -1, std::move(dims), tensor.name, tensor.sizes, tensor.strides});
  };
  std::ranges::for_each(data.inputs, declare);
  std::ranges::for_each(data.outputs, declare);
  for (const Held& held : data.held) held_bytes_.push_back(held_bytes(held));

  std::vector<Source> mentions(data.symbols.size());
  // Backwards, so that the first mention of a symbol wins, and a size wins over a stride.
  for (const bool stride : {true, false}) {
    for (auto i = static_cast<uint32_t>(num_inputs_); i-- > 0;) {
      const std::vector<uint32_t>& list = stride ? data.inputs[i].strides : data.inputs[i].sizes;
      for (auto dim = static_cast<uint32_t>(list.size()); dim-- > 0;) {
        const Expr& expr = data.exprs[list[dim]];
        if (expr.kind() == ExprKind::Symbol) mentions[expr.value()] = {0, i, dim, stride};
      }
    }
  }
  for (uint32_t s = 0; s < data.symbols.size(); ++s) {
    const Symbol& symbol = data.symbols[s];
    const Source& first = mentions[s];
    if (symbol.kind == SymbolKind::Size) {
      sizes_.push_back({s, first.argument, first.dim, first.stride, symbol.min, symbol.max});
    }
    if (symbol.kind == SymbolKind::Address) addresses_.push_back({s, symbol.buffer});
    if (is_scalar(symbol)) scalars_.push_back(s);
  }
}

void Binding::set_device(int64_t arch, int64_t device_arch, int64_t multiprocessors) {
  for (size_t s = 0; s < op().symbols.size(); ++s) {
    if (op().symbols[s].kind == SymbolKind::Arch) values_.set(s, arch);
    if (op().symbols[s].kind == SymbolKind::DeviceArch) values_.set(s, device_arch);
    if (op().symbols[s].kind == SymbolKind::Multiprocessors) values_.set(s, multiprocessors);
  }
}

void Binding::refuse_undefined(uint32_t expr) const {
  refuse(expr_text(op(), expr), " overflows or is undefined");
}

void Binding::refuse_type(const Tensor& declared, const DLTensor& given) const {
  const DLDataType type = given.dtype;
  if (std::bit_cast<uint32_t>(type) != std::bit_cast<uint32_t>(declared.dtype)) {
    fail(KS_BAD_ARGUMENT, op().name, ": ", declared.name, " must have dtype ",
         dtype_text(declared.dtype), ", got ", dtype_text(type));
  }
  if (given.ndim != declared.rank) {
    fail(KS_BAD_ARGUMENT, op().name, ": ", declared.name, " must have rank ", declared.rank,
         " (shape ", shape_text(op(), declared.sizes), "), got rank ", given.ndim);
  }
  fail(KS_BAD_ARGUMENT, op().name, ": ", declared.name, " has no shape");
}

bool Binding::review_layout(const Tensor& declared, const DLTensor& given, bool loud) const {
  bool empty = false;
  for (size_t dim = 0; dim < declared.sizes.size(); ++dim) {
    if (given.shape[dim] != integer(declared.sizes[dim])) {
      if (!loud) return false;
      refuse(declared.name, " must have shape ", shape_text(op(), declared.sizes), ", got ",
             numbers_text(shape_of(given)));
    }
    empty |= given.shape[dim] == 0;
  }
  for (size_t dim = 0; dim < declared.sizes.size() && !empty; ++dim) {
    // No element is reached through the stride of a dimension of size 1.
    if (given.shape[dim] != 1 && stride_of(given, dim) != integer(declared.strides[dim])) {
      if (!loud) return false;
      refuse(declared.name, " must have strides ", shape_text(op(), declared.strides),
             ", and its dimension ", dim, " has stride ", stride_of(given, dim));
    }
  }
  if (declared.extent < 0 && loud) refuse(declared.name, " is too large");
  return declared.extent >= 0;
}

int64_t Binding::measure(const Tensor& tensor) {
  int64_t elements = 1;
  bool empty = false;
  bool undefined = false;
  for (const Dim& dim : tensor.dims) {
    if (!dim.size->valid || (dim.size->bits | dim.stride->bits) < 0) return -1;
    empty |= dim.size->bits == 0;
    int64_t reach = 0;
    if (!dim.stride->valid ||
        __builtin_mul_overflow(dim.size->bits - 1, dim.stride->bits, &reach) ||
        __builtin_add_overflow(elements, reach, &elements)) [[unlikely]] {
      undefined = true;
    }
  }
  if (empty) return 0;
  int64_t bytes = 0;
  return undefined || __builtin_mul_overflow(elements, element_bytes(tensor.dtype), &bytes) ? -1
                                                                                            : bytes;
}

inline bool Binding::read_size(const Source& source, const DLTensor& tensor, bool loud) {
  int64_t value = source.stride ? stride_of(tensor, source.dim) : tensor.shape[source.dim];
  if (value < source.min || value > source.max) [[unlikely]] {
    if (!source.stride || tensor.shape[source.dim] > 1) {
      if (!loud) return false;
      fail(KS_BAD_ARGUMENT, op().name, ": ",
           source.stride ? "the stride of dimension " : "dimension ", source.dim, " of ",
           op().inputs[source.argument].name, " is ", value, ", outside the range ", source.min,
           " to ", source.max, " declared for ", op().symbols[source.symbol].name);
    }
    value = source.min;
  }
  values_.set(source.symbol, value);
  return true;
}

inline bool Binding::read_scalar(uint32_t index, const ks_scalar& scalar, bool loud) {
  const Symbol& symbol = op().symbols[index];
  const bool real = scalar.is_float != 0;
  if (symbol.kind == SymbolKind::FloatScalar) {
    values_.set(index,
                Value::of(real ? scalar.float_value : static_cast<double>(scalar.int_value)).bits);
    return true;
  }
  if (!real && scalar.int_value >= symbol.min && scalar.int_value <= symbol.max) {
    values_.set(index, scalar.int_value);
    return true;
  }
  if (!loud) return false;
  if (real) {
    fail(KS_BAD_ARGUMENT, op().name, ": ", symbol.name, " must be an integer, got ",
         scalar.float_value);
  }
  fail(KS_BAD_ARGUMENT, op().name, ": ", symbol.name, " is ", scalar.int_value,
       ", outside its declared range ", symbol.min, " to ", symbol.max);
}

void Binding::place(std::span<const DLTensor> inputs, std::span<const DLTensor> outputs) {
  for (const Source& source : addresses_) {
    const size_t buffer = source.argument;
    if (buffer >= inputs.size() + outputs.size()) {
      values_.set(source.symbol, 0);
      continue;
    }
    const DLTensor& tensor =
        buffer < inputs.size() ? inputs[buffer] : outputs[buffer - inputs.size()];
    values_.set(source.symbol, static_cast<int64_t>(address_of(tensor) % kAlignment));
  }
  if (values_.stale()) {
    values_.update();
    for (Tensor& tensor : tensors_) tensor.extent = measure(tensor);
    ++generation_;
  }
}

bool Binding::match(const Arguments& arguments, std::span<const DLTensor> outputs, bool loud) {
  const std::span<const DLTensor> inputs = arguments.tensors;
  if (inputs.size() != num_inputs_ || arguments.scalars.size() != scalars_.size()) {
    if (!loud) return false;
    fail(KS_BAD_ARGUMENT, op().name, ": expected ", num_inputs_, " tensors and ", scalars_.size(),
         " scalars, got ", inputs.size(), " and ", arguments.scalars.size());
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!check_type(tensors_[i], inputs[i], loud)) return false;
  }
  for (const Source& source : sizes_) {
    if (!read_size(source, inputs[source.argument], loud)) return false;
  }
  for (size_t i = 0; i < arguments.scalars.size(); ++i) {
    if (!read_scalar(scalars_[i], arguments.scalars[i], loud)) return false;
  }
  place(inputs, outputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!check_layout(tensors_[i], inputs[i], loud)) return false;
  }
  return true;
}

size_t Binding::first_that_holds() const {
  const std::vector<Variant>& variants = op().variants;
  return std::ranges::find_if(variants, [&](const Variant& v) { return holds(v.guard); }) -
         variants.begin();
}

bool Binding::accepts(const Arguments& arguments) {
  if (!match(arguments, {}, false)) return false;
  const size_t index = first_that_holds();
  return index < op().variants.size() && op().variants[index].refusal.empty();
}

size_t Binding::variant() const {
  const size_t index = first_that_holds();
  if (index == op().variants.size() || !op().variants[index].refusal.empty()) refuse_variant(index);
  return index;
}

void Binding::refuse_variant(size_t index) const {
  if (index < op().variants.size()) refuse(printable(op().variants[index].refusal, ""));
  const auto guard = [&](const Variant& variant) { return expr_text(op(), variant.guard); };
  refuse("no variant accepts this call; one of these must hold: ",
         join(op().variants, "; ", guard, kMaxMessageList));
}

ks_layout Binding::output_layout(size_t index) const {
  const Output& output = op().outputs[index];
  const int64_t bytes = extent(op().inputs.size() + index);
  if (bytes < 0) refuse(output.name, " has no valid shape: ", shape_text(op(), output.sizes));
  ks_layout layout{};
  layout.dtype = dlpack_dtype(output.dtype_code, output.dtype_bits);
  layout.ndim = static_cast<int32_t>(output.sizes.size());
  for (size_t dim = 0; dim < output.sizes.size(); ++dim) {
    layout.shape[dim] = integer(output.sizes[dim]);
    layout.strides[dim] = integer(output.strides[dim]);
  }
  layout.input = std::max(output.input, -1);
  if (output.input < 0) {
    layout.bytes = bytes;
    return layout;
  }
  layout.byte_offset = integer(output.offset);
  if (bytes > 0 && (layout.byte_offset < 0 || layout.byte_offset > extent(output.input) - bytes)) {
    refuse(output.name, " reaches outside ", tensor_name(op(), output.input));
  }
  return layout;
}

std::string Binding::where() const {
  std::vector<std::string> values;
  for (size_t s = 0; s < op().symbols.size(); ++s) {
    const Symbol& symbol = op().symbols[s];
    if (symbol.kind == SymbolKind::Address && values_.symbol(s) % 16 == 0) continue;
    const bool real = symbol.kind == SymbolKind::FloatScalar;
    values.push_back(symbol.name + " = " +
                     (real ? cat(Value::of(values_.symbol(s)).real()) : cat(values_.symbol(s))));
  }
  return values.empty() ? ""
                        : cat(" (with ", join(values, ", ", std::identity{}, kMaxMessageList), ")");
}

}  // namespace kernship::core
