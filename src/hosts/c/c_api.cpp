#include <kernship/kernship.h>

#include <algorithm>
#include <mutex>
#include <optional>

#include "hosts/c/export_folder.hpp"
#include "hosts/c/weights.hpp"
#include "op/binding.hpp"
#include "op/file.hpp"
#include "op/listing.hpp"
#include "runtime/context.hpp"

using namespace kernship::core;

// NOLINTBEGIN(readability-identifier-naming): the C interface names these.
struct ks_op {
  explicit ks_op(std::shared_ptr<const Op> loaded, std::shared_ptr<Weights> mapped = nullptr)
      : op(std::move(loaded)), weights(std::move(mapped)) {
    require_separate_outputs(op->data());
  }
  explicit ks_op(Export found) : ks_op(std::move(found.op)) {
    if (found.weights) weights = std::make_shared<Weights>(op->data(), std::move(found.weights));
  }
  std::shared_ptr<const Op> op;
  std::shared_ptr<Weights> weights;  // null unless it is an export's, and holds tensors
  mutable std::once_flag described;
  mutable std::string description;
};

struct ks_context : Context {
  ks_context(const ks_op& from, int device)
      : Context(from.op, device), source(from.op, from.weights) {
    if (source.weights) memory.emplace(*source.weights, *this);
  }
  ks_op source;
  std::optional<ContextMemory> memory;
};
// NOLINTEND(readability-identifier-naming)

namespace {

thread_local std::string last_error;

ks_status remember(ks_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (...) {
    last_error.clear();
  }
  return status;
}

template <typename Body>
ks_status guarded(Body body) noexcept {
  try {
    body();
    return KS_OK;
  } catch (const Failure& failure) {
    return remember(failure.status(), failure.what());
  } catch (const std::exception& error) {
    return remember(KS_INTERNAL_ERROR, error.what());
  }
}

template <typename T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(KS_BAD_ARGUMENT, name, " is null");
  return *pointer;
}

template <typename T>
std::span<T> list(T* items, size_t count, const char* name) {
  return {count == 0 ? items : &required(items, name), count};
}

Arguments unpack(const ks_arguments* arguments) {
  const ks_arguments& given = required(arguments, "arguments");
  return {list(given.tensors, given.num_tensors, "arguments->tensors"),
          list(given.scalars, given.num_scalars, "arguments->scalars")};
}

template <typename Tensor>
const Tensor& tensor_at(const OpData& op, const std::vector<Tensor>& tensors, size_t index) {
  if (index >= tensors.size()) {
    fail(KS_BAD_ARGUMENT, op.name, ": index ", index, " is not below ", tensors.size());
  }
  return tensors[index];
}

template <typename Tensor>
const Tensor& describe_tensor(const OpData& op, const std::vector<Tensor>& tensors, size_t index,
                              ks_tensor_info& info) {
  const Tensor& tensor = tensor_at(op, tensors, index);
  info = {tensor.name.c_str(),
          dlpack_dtype(tensor.dtype_code, tensor.dtype_bits),
          static_cast<int32_t>(tensor.sizes.size()),
          {},
          1};
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    const Expr& size = op.exprs[tensor.sizes[dim]];
    info.shape[dim] = size.kind() == ExprKind::Int ? size.value() : -1;
  }
  return tensor;
}

void describe_held(const Held& held, ks_tensor_info& info, ks_layout& layout) {
  const DLDataType dtype = dlpack_dtype(held.dtype_code, held.dtype_bits);
  const auto rank = static_cast<int32_t>(held.sizes.size());
  info = {held.name.c_str(), dtype, rank, {}, held.written ? 1 : 0};
  layout = {dtype, rank, {}, {}, static_cast<size_t>(held_bytes(held)), -1, 0};
  std::ranges::copy(held.sizes, info.shape);
  std::ranges::copy(held.sizes, layout.shape);
  std::ranges::copy(held.strides, layout.strides);
}

}  // namespace

extern "C" {

const char* ks_version() { return KERNSHIP_VERSION; }

const char* ks_last_error() { return last_error.c_str(); }

ks_status ks_op_load(const void* data, size_t size, ks_op** op) {
  return guarded([&] {
    ks_op*& result = required(op, "op") = nullptr;
    result = new ks_op(Op::parse(list(static_cast<const uint8_t*>(data), size, "data")));
  });
}

ks_status ks_op_load_file(const char* path, ks_op** op) {
  return guarded([&] {
    ks_op*& result = required(op, "op") = nullptr;
    result = new ks_op(load_op(&required(path, "path")));
  });
}

ks_status ks_op_load_export(const char* path, ks_op** op) {
  return guarded([&] {
    ks_op*& result = required(op, "op") = nullptr;
    result = new ks_op(load_export(&required(path, "path")));
  });
}

ks_status ks_op_save_file(const ks_op* op, const char* path) {
  return guarded([&] { save_op(*required(op, "op").op, &required(path, "path")); });
}

void ks_op_free(ks_op* op) { delete op; }

ks_status ks_op_describe(const ks_op* op, const char** text) {
  return guarded([&] {
    std::call_once(required(op, "op").described,
                   [&] { op->description = listing(op->op->data()); });
    required(text, "text") = op->description.c_str();
  });
}

size_t ks_op_num_inputs(const ks_op* op) {
  return op == nullptr ? 0 : op->op->data().inputs.size();
}

size_t ks_op_num_scalars(const ks_op* op) {
  return op == nullptr ? 0 : std::ranges::count_if(op->op->data().symbols, is_scalar);
}

size_t ks_op_num_outputs(const ks_op* op) {
  return op == nullptr ? 0 : op->op->data().outputs.size();
}

ks_status ks_op_input(const ks_op* op, size_t index, ks_tensor_info* info) {
  return guarded([&] {
    const OpData& data = required(op, "op").op->data();
    const Input& input = describe_tensor(data, data.inputs, index, required(info, "info"));
    info->written = input.access == Access::Write ? 1 : 0;
  });
}

ks_status ks_op_output(const ks_op* op, size_t index, ks_tensor_info* info) {
  return guarded([&] {
    const OpData& data = required(op, "op").op->data();
    describe_tensor(data, data.outputs, index, required(info, "info"));
  });
}

size_t ks_op_num_held(const ks_op* op) { return op == nullptr ? 0 : op->op->data().held.size(); }

ks_status ks_op_held(const ks_op* op, size_t index, ks_tensor_info* info, ks_layout* layout) {
  return guarded([&] {
    const OpData& data = required(op, "op").op->data();
    describe_held(tensor_at(data, data.held, index), required(info, "info"),
                  required(layout, "layout"));
  });
}

ks_status ks_op_infer_outputs(const ks_op* op, const ks_arguments* arguments, ks_layout* outputs,
                              size_t num_outputs) {
  return guarded([&] {
    Binding binding(required(op, "op").op);
    if (num_outputs != binding.op().outputs.size()) {
      fail(KS_BAD_ARGUMENT, binding.op().name, ": expected room for ", binding.op().outputs.size(),
           " outputs, got ", num_outputs);
    }
    binding.bind(unpack(arguments));
    const std::span<ks_layout> layouts = list(outputs, num_outputs, "outputs");
    for (size_t i = 0; i < layouts.size(); ++i) layouts[i] = binding.output_layout(i);
  });
}

ks_status ks_prepare(const ks_op* op, int32_t device, ks_context** context) {
  return guarded([&] {
    ks_context*& result = required(context, "context") = nullptr;
    result = new ks_context(required(op, "op"), device);
  });
}

ks_status ks_open(const char* path, int32_t device, ks_context** context) {
  return guarded([&] {
    ks_context*& result = required(context, "context") = nullptr;
    result = new ks_context(ks_op(load_export(&required(path, "path"))), device);
  });
}

void ks_context_free(ks_context* context) { delete context; }

ks_status ks_context_op(const ks_context* context, ks_op** op) {
  return guarded([&] {
    ks_op*& result = required(op, "op") = nullptr;
    const ks_op& source = required(context, "context").source;
    result = new ks_op(source.op, source.weights);
  });
}

DLDevice ks_context_device(const ks_context* context) {
  return context == nullptr ? DLDevice{kDLCUDA, -1} : context->tensor_device();
}

ks_status ks_reset_state(ks_context* context, void* stream) {
  return guarded([&] {
    const OpData& op = required(context, "context").binding().op();
    if (context->memory) {
      context->memory->reset_state(static_cast<CUstream>(stream));
    } else if (std::ranges::any_of(op.held, &Held::written)) {
      fail(KS_BAD_ARGUMENT, op.name,
           ": its state has no first values, because it was not opened as an export");
    }
  });
}

ks_status ks_hold(ks_context* context, const DLTensor* tensors, size_t num_tensors) {
  return guarded([&] {
    if (required(context, "context").memory) {
      fail(KS_BAD_ARGUMENT, context->binding().op().name,
           ": it has its export's weights; to bind your own, load it with ks_op_load_file");
    }
    context->hold(list(tensors, num_tensors, "tensors"));
  });
}

ks_status ks_workspace_size(ks_context* context, const ks_arguments* arguments, size_t* bytes) {
  return guarded(
      [&] { required(bytes, "bytes") = required(context, "context").bind(unpack(arguments)); });
}

ks_status ks_run(ks_context* context, const ks_arguments* arguments, const DLTensor* outputs,
                 size_t num_outputs, void* workspace, size_t workspace_bytes, void* stream) {
  return guarded([&] {
    required(context, "context")
        .run(unpack(arguments), list(outputs, num_outputs, "outputs"), workspace, workspace_bytes,
             stream);
  });
}

}  // extern "C"
