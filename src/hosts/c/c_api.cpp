#include <kernship/kernship.h>

#include <algorithm>
#include <mutex>

#include "op/binding.hpp"
#include "op/file.hpp"
#include "op/listing.hpp"
#include "runtime/context.hpp"

using namespace kernship::core;

// NOLINTBEGIN(readability-identifier-naming): the C interface names these.
struct ks_op {
  explicit ks_op(std::shared_ptr<const Op> loaded) : op(std::move(loaded)) {
    require_separate_outputs(op->data());
  }
  std::shared_ptr<const Op> op;
  mutable std::once_flag described;
  mutable std::string description;
};

struct ks_context : Context {
  using Context::Context;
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
const Tensor& describe_tensor(const OpData& op, const std::vector<Tensor>& tensors, size_t index,
                              ks_tensor_info& info) {
  if (index >= tensors.size()) {
    fail(KS_BAD_ARGUMENT, op.name, ": index ", index, " is not below ", tensors.size());
  }
  const Tensor& tensor = tensors[index];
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
    result = new ks_context(required(op, "op").op, device);
  });
}

void ks_context_free(ks_context* context) { delete context; }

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
