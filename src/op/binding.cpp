#include "op/binding.hpp"

#include <algorithm>

#include "op/listing.hpp"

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

std::string numbers_text(std::span<const int64_t> numbers) {
  return cat("[", join(numbers, ", ", std::identity{}), "]");
}

}  // namespace

Binding::Binding(std::shared_ptr<const Op> shared)
    : op_(std::move(shared)),
      sources_(op().symbols.size()),
      symbols_(op().symbols.size()),
      values_(op().exprs.size()),
      extents_(first_temporary(op())) {
  // Backwards, so that the first mention of a symbol wins, and a size wins over a stride.
  for (const bool stride : {true, false}) {
    for (auto i = static_cast<uint32_t>(op().inputs.size()); i-- > 0;) {
      const std::vector<uint32_t>& list = stride ? op().inputs[i].strides : op().inputs[i].sizes;
      for (auto dim = static_cast<uint32_t>(list.size()); dim-- > 0;) {
        const Expr& expr = op().exprs[list[dim]];
        if (expr.kind() == ExprKind::Symbol) sources_[expr.value()] = {i, dim, stride};
      }
    }
  }
  for (size_t s = 0; s < sources_.size(); ++s) {
    if (is_scalar(op().symbols[s])) sources_[s] = {static_cast<uint32_t>(num_scalars_++), 0, false};
  }
}

void Binding::set_device(int64_t arch, int64_t multiprocessors) {
  for (size_t s = 0; s < symbols_.size(); ++s) {
    if (op().symbols[s].kind == SymbolKind::Arch) symbols_[s] = arch;
    if (op().symbols[s].kind == SymbolKind::Multiprocessors) symbols_[s] = multiprocessors;
  }
  stale_ = true;
}

template <typename Tensor>
void Binding::check_type(const Tensor& declared, const DLTensor& given) const {
  const DLDataType type = given.dtype;
  if (type.code != declared.dtype_code || type.bits != declared.dtype_bits || type.lanes != 1) {
    fail(KS_BAD_ARGUMENT, op().name, ": ", declared.name, " must have dtype ",
         dtype_name(declared.dtype_code, declared.dtype_bits), ", got ",
         dtype_name(type.code, type.bits), type.lanes == 1 ? "" : cat("x", type.lanes));
  }
  if (static_cast<size_t>(given.ndim) != declared.sizes.size()) {
    fail(KS_BAD_ARGUMENT, op().name, ": ", declared.name, " must have rank ", declared.sizes.size(),
         " (shape ", shape_text(op(), declared.sizes), "), got rank ", given.ndim);
  }
  if (given.ndim > 0 && given.shape == nullptr) {
    fail(KS_BAD_ARGUMENT, op().name, ": ", declared.name, " has no shape");
  }
}

template <typename Tensor>
void Binding::check_layout(const Tensor& declared, const DLTensor& given) const {
  bool empty = false;
  for (size_t dim = 0; dim < declared.sizes.size(); ++dim) {
    if (given.shape[dim] != integer(declared.sizes[dim])) {
      refuse(declared.name, " must have shape ", shape_text(op(), declared.sizes), ", got ",
             numbers_text(shape_of(given)));
    }
    empty |= given.shape[dim] == 0;
  }
  for (size_t dim = 0; dim < declared.sizes.size() && !empty; ++dim) {
    // No element is reached through the stride of a dimension of size 1.
    if (given.shape[dim] != 1 && stride_of(given, dim) != integer(declared.strides[dim])) {
      refuse(declared.name, " must have strides ", shape_text(op(), declared.strides),
             ", and its dimension ", dim, " has stride ", stride_of(given, dim));
    }
  }
}

template <typename Tensor>
int64_t Binding::measure(const Tensor& declared) const {
  Value last = Value::of(int64_t{0});
  bool empty = false;
  for (size_t dim = 0; dim < declared.sizes.size(); ++dim) {
    const Value size = values_[declared.sizes[dim]];
    const Value stride = values_[declared.strides[dim]];
    if (!size.valid || size.bits < 0 || stride.bits < 0) return -1;
    empty |= size.bits == 0;
    last = apply(ExprKind::Add, last, apply(ExprKind::Mul, Value::of(size.bits - 1), stride));
  }
  const Value bytes = apply(ExprKind::Mul, apply(ExprKind::Add, last, Value::of(int64_t{1})),
                            Value::of(int64_t{declared.dtype_bits / 8}));
  if (empty) return 0;
  return bytes.valid ? bytes.bits : -1;
}

int64_t Binding::read_size(const Symbol& symbol, Source source, const DLTensor& tensor) const {
  const int64_t value = source.stride ? stride_of(tensor, source.dim) : tensor.shape[source.dim];
  if (value >= symbol.min && value <= symbol.max) return value;
  if (source.stride && tensor.shape[source.dim] <= 1) return symbol.min;
  fail(KS_BAD_ARGUMENT, op().name, ": ", source.stride ? "the stride of dimension " : "dimension ",
       source.dim, " of ", op().inputs[source.argument].name, " is ", value, ", outside the range ",
       symbol.min, " to ", symbol.max, " declared for ", symbol.name);
}

int64_t Binding::read_scalar(const Symbol& symbol, const ks_scalar& scalar) const {
  if (symbol.kind == SymbolKind::FloatScalar) {
    const bool real = scalar.is_float != 0;
    return Value::of(real ? scalar.float_value : static_cast<double>(scalar.int_value)).bits;
  }
  if (scalar.is_float != 0) {
    fail(KS_BAD_ARGUMENT, op().name, ": ", symbol.name, " must be an integer, got ",
         scalar.float_value);
  }
  if (scalar.int_value < symbol.min || scalar.int_value > symbol.max) {
    fail(KS_BAD_ARGUMENT, op().name, ": ", symbol.name, " is ", scalar.int_value,
         ", outside its declared range ", symbol.min, " to ", symbol.max);
  }
  return scalar.int_value;
}

void Binding::bind(const Arguments& arguments, std::span<const DLTensor> outputs) {
  const OpData& data = op();
  const size_t num_inputs = data.inputs.size();
  if (arguments.tensors.size() != num_inputs || arguments.scalars.size() != num_scalars_) {
    fail(KS_BAD_ARGUMENT, data.name, ": expected ", num_inputs, " tensors and ", num_scalars_,
         " scalars, got ", arguments.tensors.size(), " and ", arguments.scalars.size());
  }
  for (size_t i = 0; i < num_inputs; ++i) check_type(data.inputs[i], arguments.tensors[i]);
  for (size_t s = 0; s < symbols_.size(); ++s) {
    const Symbol& symbol = data.symbols[s];
    int64_t value = symbols_[s];
    if (symbol.kind == SymbolKind::Size) {
      value = read_size(symbol, sources_[s], arguments.tensors[sources_[s].argument]);
    } else if (is_scalar(symbol)) {
      value = read_scalar(symbol, arguments.scalars[sources_[s].argument]);
    } else if (symbol.kind == SymbolKind::Address && symbol.buffer < num_inputs + outputs.size()) {
      const DLTensor& tensor = symbol.buffer < num_inputs ? arguments.tensors[symbol.buffer]
                                                          : outputs[symbol.buffer - num_inputs];
      value = static_cast<int64_t>(address_of(tensor) % kAlignment);
    }
    stale_ |= value != symbols_[s];
    symbols_[s] = value;
  }
  if (stale_) {
    evaluate(data.exprs, symbols_, values_);
    for (size_t i = 0; i < extents_.size(); ++i) {
      extents_[i] =
          i < num_inputs ? measure(data.inputs[i]) : measure(data.outputs[i - num_inputs]);
    }
    stale_ = false;
    ++generation_;
  }
  for (size_t i = 0; i < num_inputs; ++i) {
    check_layout(data.inputs[i], arguments.tensors[i]);
    if (extents_[i] < 0) refuse(data.inputs[i].name, " is too large");
  }
}

void Binding::check_output(size_t index, const DLTensor& tensor) const {
  check_type(op().outputs[index], tensor);
  check_layout(op().outputs[index], tensor);
  if (extent(op().inputs.size() + index) < 0) refuse(op().outputs[index].name, " is too large");
}

const Variant& Binding::variant() const {
  for (const Variant& variant : op().variants) {
    if (!holds(variant.guard)) continue;
    if (!variant.refusal.empty()) refuse(variant.refusal);
    return variant;
  }
  refuse("no variant accepts this call; one of these must hold: ",
         join(op().variants, "; ",
              [&](const Variant& variant) { return expr_text(op(), variant.guard); }));
}

ks_layout Binding::output_layout(size_t index) const {
  const Output& output = op().outputs[index];
  const int64_t bytes = extent(op().inputs.size() + index);
  if (bytes < 0) refuse(output.name, " has no valid shape: ", shape_text(op(), output.sizes));
  ks_layout layout{};
  layout.dtype = {output.dtype_code, output.dtype_bits, 1};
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
    refuse(output.name, " reaches outside ", op().inputs[output.input].name);
  }
  return layout;
}

std::string Binding::where() const {
  std::vector<std::string> values;
  for (size_t s = 0; s < symbols_.size(); ++s) {
    const Symbol& symbol = op().symbols[s];
    if (symbol.kind == SymbolKind::Address && symbols_[s] % 16 == 0) continue;
    const bool real = symbol.kind == SymbolKind::FloatScalar;
    values.push_back(symbol.name + " = " +
                     (real ? cat(Value::of(symbols_[s]).real()) : cat(symbols_[s])));
  }
  return values.empty() ? "" : cat(" (with ", join(values, ", ", std::identity{}), ")");
}

}  // namespace kernship::core
