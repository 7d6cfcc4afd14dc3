#include "hosts/python/bindings.hpp"

namespace {

// The name of a class in kernship.errors.
const char* error_class(ks_status status) {
  switch (status) {
    case KS_BAD_OP: return "FormatError";
    case KS_BAD_ARGUMENT: return "GuardError";
    case KS_UNSUPPORTED: return "UnavailableError";
    case KS_IO_ERROR: return "FileError";
    default: return "ExecutionError";
  }
}

}  // namespace

void kernship::core::set_python_error(const Failure& failure) {
  // A damaged op can put any bytes into a message.
  const std::string_view text = failure.what();
  if (restore_interrupt(text)) return;
  const nb::object message = nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "replace");
  const nb::object type =
      nb::module_::import_("kernship.errors").attr(error_class(failure.status()));
  PyErr_SetObject(type.ptr(), message.ptr());
}

NB_MODULE(_native, module) {
  using namespace kernship::core;
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Failure& failure) {
      set_python_error(failure);
    }
  });
  // Ops kept in module globals are still alive when the interpreter exits.
  nb::set_leak_warnings(false);
  module.attr("version") = KERNSHIP_VERSION;
  bind_format(module);
  bind_solver(module);
  bind_runtime(module);
  bind_emulation(module);
  bind_callee(module);
  bind_guard(module);
  bind_dispatch(module);
}
