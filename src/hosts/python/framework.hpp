// PyTorch, reached through DLPack's C exchange table and a few callables, so as not to link to it.
#pragma once

#include <algorithm>
#include <vector>

#include "hosts/python/call.hpp"

namespace kernship::core {

// Calls a function's C code directly where it has any and takes no arguments.
class Query {
 public:
  explicit Query(nb::object function) : function_(std::move(function)) {
    PyObject* object = function_.ptr();
    if (PyCFunction_Check(object) && PyCFunction_GetFlags(object) == METH_NOARGS) {
      direct_ = PyCFunction_GetFunction(object);
      self_ = PyCFunction_GetSelf(object);
    }
  }

  nb::object operator()() const {
    return checked(direct_ != nullptr ? direct_(self_, nullptr)
                                      : PyObject_CallNoArgs(function_.ptr()));
  }
  [[nodiscard]] bool is_true() const { return (*this)().ptr() == Py_True; }

 private:
  nb::object function_;
  PyCFunction direct_ = nullptr;
  PyObject* self_ = nullptr;
};

// The exchange table and the attribute `requires_grad` each wrap a function of PyTorch's in
// bookkeeping that costs several times as much, and more than all of an op's guards.
struct Unwrapped {
  // Earlier releases lack the last parameter, and ignore the register that it comes in.
  void (*describe)(const void* handle, DLTensor* tensor, bool read_only) = nullptr;  // may throw
  bool (*requires_grad)(const void* pointer) = nullptr;
  void (*bump_version)(const void* handle) = nullptr;  // may throw
  size_t tensor_object_bytes = 0;                      // see `Fingerprints`
  // The byte and the bit of a tensor's C++ object that say it is lazily negated. 0 if unknown.
  size_t negation_offset = 0;
  uint8_t negation_mask = 0;

  // A handle is one pointer, and follows the header of the tensor's Python object.
  static void* const* handle_of(PyObject* tensor) { return reinterpret_cast<void**>(tensor + 1); }
};

class Framework {
 public:
  Framework(const nb::type_object& tensor_type, nb::object grad_enabled,
            nb::object autocast_enabled, nb::object bump_versions)
      : grad_enabled(std::move(grad_enabled)),
        autocast_enabled(std::move(autocast_enabled)),
        types_{tensor_type},
        bump_versions_(std::move(bump_versions)),
        is_neg_(tensor_type.attr("is_neg")),
        is_conj_(tensor_type.attr("is_conj")),
        api_(static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(
            tensor_type.attr("__dlpack_c_exchange_api__").ptr(), "dlpack_exchange_api"))) {
    if (api_ == nullptr) throw nb::python_error();
    if (api_->header.version.major != DLPACK_MAJOR_VERSION ||
        api_->dltensor_from_py_object_no_sync == nullptr) {
      fail(KS_UNSUPPORTED, "this release of PyTorch has a DLPack interface that kernship lacks");
    }
  }

  // A subclass whose data is as plain as a tensor's.
  void admit(const nb::type_object& type) {
    if (!knows_type(type.ptr())) types_.push_back(type);
  }

  [[nodiscard]] bool knows(PyObject* value) const {
    return knows_type(reinterpret_cast<PyObject*>(Py_TYPE(value)));
  }

  // False for anything but a tensor whose memory holds its values.
  bool read(PyObject* value, DLTensor& tensor) const {
    if (!knows(value) || !describe(value, tensor)) return false;
    return !is_negated(value) && (tensor.dtype.code != kDLComplex || !has(is_conj_, value));
  }

  [[nodiscard]] bool requires_grad(PyObject* tensor) const {
    return unwrapped.requires_grad != nullptr
               ? unwrapped.requires_grad(*Unwrapped::handle_of(tensor))
               : nb::handle(tensor).attr("requires_grad").ptr() == Py_True;
  }

  // Tells autograd that the tensor was written.
  void bump_version(PyObject* tensor) const {
    if (unwrapped.bump_version != nullptr) {
      try {
        return unwrapped.bump_version(static_cast<const void*>(Unwrapped::handle_of(tensor)));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        // An inference tensor has no version, which the function below knows.
      }
    }
    bump_versions_(nb::make_tuple(nb::handle(tensor)));
  }

  [[nodiscard]] bool needs_gradients(const Call& call) const {
    const auto flagged = [&](PyObject* tensor) { return requires_grad(tensor); };
    return std::ranges::any_of(call.objects.all(), flagged) && grad_enabled.is_true();
  }

  [[nodiscard]] void* stream(DLDevice device) const {
    void* current = nullptr;
    if (api_->current_work_stream(device.device_type, device.device_id, &current) != 0) {
      throw nb::python_error();
    }
    return current;
  }

  Query grad_enabled;
  Query autocast_enabled;
  Unwrapped unwrapped;  // null unless this release of PyTorch is known to have them

 private:
  static bool has(const nb::object& flag, PyObject* tensor) {
    return checked(PyObject_Vectorcall(flag.ptr(), &tensor, 1, nullptr)).ptr() != Py_False;
  }

  [[nodiscard]] bool is_negated(PyObject* tensor) const {
    if (unwrapped.negation_mask == 0) return has(is_neg_, tensor);
    const auto* bytes = static_cast<const uint8_t*>(*Unwrapped::handle_of(tensor));
    return (bytes[unwrapped.negation_offset] & unwrapped.negation_mask) != 0;
  }

  bool describe(PyObject* value, DLTensor& tensor) const {
    if (unwrapped.describe == nullptr) {
      if (api_->dltensor_from_py_object_no_sync(value, &tensor) == 0) return true;
      PyErr_Clear();
      return false;
    }
    try {
      unwrapped.describe(static_cast<const void*>(Unwrapped::handle_of(value)), &tensor, false);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  [[nodiscard]] bool knows_type(PyObject* type) const {
    return std::ranges::any_of(types_, [&](const nb::object& ours) { return ours.ptr() == type; });
  }

  std::vector<nb::object> types_;
  nb::object bump_versions_;
  nb::object is_neg_;
  nb::object is_conj_;
  const DLPackExchangeAPI* api_;
};

// Allocates on one device. Both callables take sizes, strides and a dtype.
//
// The exchange table has an allocator too, but it takes no strides, and its tensors only borrow
// their memory: record_stream() silently does nothing for them.
struct Allocator {
  DLDevice device;
  nb::object anywhere;
  nb::object if_current;  // several times faster, but uses the current device
  Query current_device;

  [[nodiscard]] bool is_current() const {
    return PyLong_AsLong(current_device().ptr()) == device.device_id;
  }
};

}  // namespace kernship::core
