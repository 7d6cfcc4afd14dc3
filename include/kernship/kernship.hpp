// Owning C++ wrappers over kernship.h. Failures are thrown as kernship::Error.
#pragma once

#include <kernship/kernship.h>

#include <cstddef>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace kernship {

class Error : public std::runtime_error {
 public:
  Error(ks_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] ks_status status() const noexcept { return status_; }

 private:
  ks_status status_;
};

using Tensors = std::span<const DLTensor>;
using Scalars = std::span<const ks_scalar>;

inline ks_scalar int_scalar(int64_t value) { return {0, value, 0.0}; }
inline ks_scalar float_scalar(double value) { return {1, 0, value}; }

// A tensor over device memory. It borrows the layout's shape and strides.
inline DLTensor tensor_of(ks_layout& layout, void* data, DLDevice device) {
  return {data, device, layout.ndim, layout.dtype, layout.shape, layout.strides, 0};
}

namespace detail {

inline void check(ks_status status) {
  if (status != KS_OK) throw Error(status, ks_last_error());
}

inline ks_arguments arguments(Tensors tensors, Scalars scalars) {
  return {tensors.data(), tensors.size(), scalars.data(), scalars.size()};
}

}  // namespace detail

class Op;

// A weight or a piece of state.
struct HeldTensor {
  ks_tensor_info info;
  ks_layout layout;
};

// An op prepared for one device. One thread may use it at a time.
class Context {
 public:
  // Opens an export's folder, with its weights and state on the device.
  static Context open(const std::string& path, int device = 0) {
    ks_context* handle = nullptr;
    detail::check(ks_open(path.c_str(), device, &handle));
    return Context(handle);
  }

  // It may outlive this context.
  [[nodiscard]] Op op() const;
  [[nodiscard]] DLDevice device() const { return ks_context_device(handle_.get()); }

  void reset_state(void* stream) { detail::check(ks_reset_state(get(), stream)); }
  void hold(Tensors tensors) { detail::check(ks_hold(get(), tensors.data(), tensors.size())); }

  size_t workspace_size(Tensors inputs, Scalars scalars = {}) {
    const ks_arguments arguments = detail::arguments(inputs, scalars);
    size_t bytes = 0;
    detail::check(ks_workspace_size(get(), &arguments, &bytes));
    return bytes;
  }

  void run(Tensors inputs, Tensors outputs, void* workspace, size_t workspace_bytes, void* stream,
           Scalars scalars = {}) {
    const ks_arguments arguments = detail::arguments(inputs, scalars);
    detail::check(ks_run(get(), &arguments, outputs.data(), outputs.size(), workspace,
                         workspace_bytes, stream));
  }

  [[nodiscard]] ks_context* get() noexcept { return handle_.get(); }

 private:
  friend class Op;
  explicit Context(ks_context* handle) : handle_(handle, ks_context_free) {}
  std::unique_ptr<ks_context, void (*)(ks_context*)> handle_;
};

// Immutable; copies share one op.
class Op {
 public:
  static Op load(const std::string& path) {
    ks_op* handle = nullptr;
    detail::check(ks_op_load_file(path.c_str(), &handle));
    return Op(handle);
  }

  static Op load_export(const std::string& path) {
    ks_op* handle = nullptr;
    detail::check(ks_op_load_export(path.c_str(), &handle));
    return Op(handle);
  }

  static Op from_bytes(std::span<const std::byte> bytes) {
    ks_op* handle = nullptr;
    detail::check(ks_op_load(bytes.data(), bytes.size(), &handle));
    return Op(handle);
  }

  void save(const std::string& path) const { detail::check(ks_op_save_file(get(), path.c_str())); }

  [[nodiscard]] std::string describe() const {
    const char* text = nullptr;
    detail::check(ks_op_describe(get(), &text));
    return text;
  }

  [[nodiscard]] std::vector<ks_tensor_info> inputs() const {
    return infos(ks_op_num_inputs(get()), ks_op_input);
  }

  [[nodiscard]] std::vector<ks_tensor_info> outputs() const {
    return infos(ks_op_num_outputs(get()), ks_op_output);
  }

  [[nodiscard]] std::vector<HeldTensor> held() const {
    std::vector<HeldTensor> result(ks_op_num_held(get()));
    for (size_t i = 0; i < result.size(); ++i) {
      detail::check(ks_op_held(get(), i, &result[i].info, &result[i].layout));
    }
    return result;
  }

  [[nodiscard]] std::vector<ks_layout> infer_outputs(Tensors inputs, Scalars scalars = {}) const {
    const ks_arguments arguments = detail::arguments(inputs, scalars);
    std::vector<ks_layout> layouts(ks_op_num_outputs(get()));
    detail::check(ks_op_infer_outputs(get(), &arguments, layouts.data(), layouts.size()));
    return layouts;
  }

  [[nodiscard]] Context prepare(int device = 0) const {
    ks_context* handle = nullptr;
    detail::check(ks_prepare(get(), device, &handle));
    return Context(handle);
  }

  [[nodiscard]] const ks_op* get() const noexcept { return handle_.get(); }

 private:
  friend class Context;
  explicit Op(ks_op* handle) : handle_(handle, ks_op_free) {}

  std::vector<ks_tensor_info> infos(size_t count, ks_status (*read)(const ks_op*, size_t,
                                                                    ks_tensor_info*)) const {
    std::vector<ks_tensor_info> result(count);
    for (size_t i = 0; i < count; ++i) detail::check(read(get(), i, &result[i]));
    return result;
  }

  std::shared_ptr<ks_op> handle_;
};

inline Op Context::op() const {
  ks_op* handle = nullptr;
  detail::check(ks_context_op(handle_.get(), &handle));
  return Op(handle);
}

}  // namespace kernship
