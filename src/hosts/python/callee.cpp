#include "hosts/python/callee.hpp"

#include <optional>
#include <utility>

#include "hosts/python/captures.hpp"
#include "hosts/python/fingerprints.hpp"
#include "hosts/python/lending.hpp"

namespace kernship::core {
namespace {

constexpr DLTensor kNoTensor{nullptr, {kDLCPU, 0}, 0, {}, nullptr, nullptr, 0};

nb::object tuple_of(const int64_t* numbers, int32_t count) {
  nb::object tuple = checked(PyTuple_New(count));
  for (int32_t i = 0; i < count; ++i) {
    PyTuple_SetItem(tuple.ptr(), i, checked(PyLong_FromLongLong(numbers[i])).release().ptr());
  }
  return tuple;
}

template <typename Body>
auto with_call(const Framework& framework, const nb::list& tensors, const nb::list& scalars,
               const nb::tuple& held, Body body) {
  Call call(tensors.size(), scalars.size());
  const Scratch<PyObject*> held_objects(held.size());
  std::ranges::transform(held, held_objects.all().begin(), &nb::handle::ptr);
  call.held = held_objects.all();
  for (size_t i = 0; i < tensors.size(); ++i) {
    call.objects[i] = nb::handle(tensors[i]).ptr();
    if (!framework.read(call.objects[i], call.tensors[i])) {
      fail(KS_BAD_ARGUMENT, "tensor ", i, " has no plain data that a kernel could read");
    }
  }
  for (size_t i = 0; i < scalars.size(); ++i) {
    if (!read_number(nb::handle(scalars[i]).ptr(), call.scalars[i])) {
      fail(KS_BAD_ARGUMENT, "number ", i, " is neither a float nor an integer of 64 bits");
    }
  }
  return body(call);
}

}  // namespace

Callee::Callee(std::shared_ptr<const Op> op, std::shared_ptr<const Framework> framework,
               Setup setup)
    : framework_(std::move(framework)),
      setup_(std::move(setup)),
      num_outputs_(op->data().outputs.size()),
      first_held_(first_held(op->data())),
      num_held_(op->data().held.size()),
      views_outputs_(views_outputs(op->data())),
      contexts_(std::move(op)) {
  if (setup_.result.num_tensors() != num_outputs_ || setup_.dtypes.size() != num_outputs_ + 1) {
    fail(KS_BAD_OP, "the op's Python result does not match its outputs");
  }
}

nb::object Callee::allocate(const ks_layout& layout, nb::handle dtype, bool current,
                            DLTensor& tensor) const {
  const nb::object sizes = tuple_of(layout.shape, layout.ndim);
  const nb::object strides = tuple_of(layout.strides, layout.ndim);
  const std::array arguments{sizes.ptr(), strides.ptr(), dtype.ptr()};
  const Allocator& allocator = setup_.allocator;
  PyObject* function = (current ? allocator.if_current : allocator.anywhere).ptr();
  nb::object made = checked(PyObject_Vectorcall(function, arguments.data(), 3, nullptr));
  if (!framework_->read(made.ptr(), tensor)) {
    fail(KS_BAD_ARGUMENT, "PyTorch allocated a tensor with no plain data");
  }
  return made;
}

bool Callee::hold(Context& context, const Call& call, bool loud) const {
  if (num_held_ == 0) return true;
  // Each is checked on every call, since `tensor.data = other` moves it and tells nobody.
  const std::span<PyObject* const> held = call.held.first(std::min(call.held.size(), num_held_));
  Fingerprints bound(*framework_, context.host_notes);
  if (bound.match(held)) return true;
  bound.forget();
  const Scratch<DLTensor> tensors(held.size());
  for (size_t i = 0; i < held.size(); ++i) {
    if (framework_->read(held[i], tensors[i])) continue;
    if (!loud) return false;
    fail(KS_BAD_ARGUMENT, "held tensor ", i, " has no plain data that a kernel could read");
  }
  for (size_t i = 0; i < std::min(held.size(), setup_.held_strides.size()); ++i) {
    const std::span<const int64_t> strides(tensors[i].strides, tensors[i].ndim);
    if (std::ranges::equal(strides, setup_.held_strides[i])) continue;
    if (!loud) return false;
    fail(KS_BAD_ARGUMENT, "held tensor ", i, " has other strides than at capture");
  }
  if (loud) {
    context.hold(tensors.all());
  } else if (!context.try_hold(tensors.all())) {
    return false;
  }
  bound.take(held, tensors.all());
  return true;
}

PyObject* Callee::object_of(const Call& call, size_t buffer) const {
  return buffer < first_held_ ? call.objects[buffer] : call.held[buffer - first_held_];
}

nb::object Callee::view(const Call& call, const ks_layout& layout, size_t index) const {
  const nb::handle base = object_of(call, layout.input);
  DLTensor input = kNoTensor;
  if (std::cmp_less(layout.input, first_held_)) {
    input = call.tensors[layout.input];
  } else if (!framework_->read(base.ptr(), input)) {
    fail(KS_BAD_ARGUMENT, "a held tensor has no plain data any more");
  }
  const bool is_new = index < setup_.new_views.size() && setup_.new_views[index];
  bool whole = !is_new && layout.byte_offset == 0 && input.ndim == layout.ndim &&
               std::bit_cast<uint32_t>(input.dtype) == std::bit_cast<uint32_t>(layout.dtype);
  for (int32_t dim = 0; whole && dim < layout.ndim; ++dim) {
    whole = input.shape[dim] == layout.shape[dim] &&
            (input.strides[dim] == layout.strides[dim] || layout.shape[dim] == 1);
  }
  return whole ? nb::borrow(base) : view_of(base, layout, index);
}

nb::object Callee::view_of(nb::handle base, const ks_layout& layout, size_t index) const {
  return setup_.view(base, setup_.dtypes[index], tuple_of(layout.shape, layout.ndim),
                     tuple_of(layout.strides, layout.ndim), layout.byte_offset);
}

nb::object Callee::run(Context& context, const Call& call, size_t workspace_bytes, void* stream) {
  const Scratch<nb::object, 4> results(num_outputs_);
  const Scratch<DLTensor, 4> outputs(num_outputs_);
  const size_t num_inputs = call.objects.all().size();
  std::optional<bool> current;
  const auto fresh = [&](const ks_layout& layout, size_t index, DLTensor& tensor) {
    if (!current) current = setup_.allocator.is_current();
    return allocate(layout, setup_.dtypes[index], *current, tensor);
  };
  for (size_t i = 0; i < num_outputs_; ++i) {
    const ks_layout layout = context.binding().output_layout(i);
    outputs[i] = kNoTensor;
    if (layout.input < 0) {
      results[i] = fresh(layout, i, outputs[i]);
    } else if (std::cmp_less(layout.input, num_inputs) ||
               std::cmp_greater_equal(layout.input, first_held_)) {
      results[i] = view(call, layout, i);
    }
  }
  for (size_t i = 0; views_outputs_ && i < num_outputs_; ++i) {
    if (results[i].is_valid()) continue;
    const ks_layout layout = context.binding().output_layout(i);
    results[i] = view_of(results[layout.input - num_inputs], layout, i);
  }
  const SteadyWorkspaces::Lease steady =
      workspace_bytes > 0 && context.wants_steady_workspace(stream)
          ? workspaces_.lease(context.device(), stream, workspace_bytes)
          : SteadyWorkspaces::Lease();
  // The allocator hands this memory out again only to later work on the same stream.
  nb::object owner;
  void* workspace = nullptr;
  size_t room = workspace_bytes;
  if (steady) {
    workspace = steady.address();
  } else if (workspace_bytes > 0) {
    // PyTorch aligns GPU memory enough for a workspace, but not host memory.
    room = workspace_bytes + (emulated_arch_ == 0 ? 0 : kAlignment);
    DLTensor memory = kNoTensor;
    owner = fresh({{}, 1, {static_cast<int64_t>(room)}, {1}, room, -1, 0}, num_outputs_, memory);
    workspace = std::bit_cast<void*>(address_of(memory));
    std::align(kAlignment, workspace_bytes, workspace, room);
  }
  nb::object random_state;
  std::optional<RandomLoan> loan;
  if (setup_.new_random_state.is_valid()) {
    random_state = setup_.new_random_state();
    DLTensor memory = kNoTensor;
    if (!framework_->read(random_state.ptr(), memory)) {
      fail(KS_BAD_ARGUMENT, "PyTorch drew a tensor with no plain data");
    }
    loan.emplace(address_of(memory));
  }
  {
    // A launch blocks when the stream's queue is full.
    const nb::gil_scoped_release released;
    context.run_bound(call.tensors.all(), outputs.all(), workspace, room, stream);
  }
  for (const size_t buffer : setup_.versioned) framework_->bump_version(object_of(call, buffer));
  if (setup_.check_updates.is_valid()) {
    nb::list tensors;
    for (PyObject* tensor : call.objects.all()) tensors.append(nb::handle(tensor));
    setup_.check_updates(tensors);
  }
  return setup_.result.build(results.all(), call.held.subspan(num_held_));
}

bool Callee::has_gradient_flags(const Call& call) const {
  const auto flag = [&](PyObject* tensor) { return framework_->requires_grad(tensor); };
  return setup_.gradient_flags.empty() ||
         std::ranges::equal(call.objects.all(), setup_.gradient_flags, {}, flag);
}

// The wrapper may have asked `x is y`.
bool Callee::has_same_objects(const Call& call) const {
  const std::span<PyObject*> objects = call.objects.all();
  for (size_t i = 0; i < std::min(objects.size(), setup_.same_objects.size()); ++i) {
    if (std::cmp_not_equal(std::ranges::find(objects, objects[i]) - objects.begin(),
                           setup_.same_objects[i]))
      return false;
  }
  return true;
}

bool Callee::is_on_its_device(const Call& call) const {
  if (emulated_arch_ != emulated_arch) return false;
  const DLDevice device = setup_.allocator.device;
  const std::span<const DLTensor> tensors = call.tensors.all();
  return tensors.empty() ? setup_.allocator.is_current()
                         : tensors[0].device.device_type == device.device_type &&
                               tensors[0].device.device_id == device.device_id;
}

nb::object Callee::try_call(const Call& call) {
  if (!is_on_its_device(call) || !has_gradient_flags(call) || !has_same_objects(call)) return {};
  if (setup_.avoids_autocast && framework_->autocast_enabled.is_true()) return {};
  const DLDevice device = setup_.allocator.device;
  void* stream = framework_->stream(device);
  try {
    const ContextPool::Lease context = contexts_.claim(device.device_id, stream);
    if (!hold(*context, call, false)) return {};
    const std::optional<size_t> workspace_bytes = context->try_bind(call.arguments());
    return workspace_bytes ? run(*context, call, *workspace_bytes, stream) : nb::object();
  } catch (const Failure& failure) {
    // Any other failure comes before the first launch.
    if (failure.status() == KS_DRIVER_ERROR) throw;
    return {};
  }
}

nb::object Callee::call(const Call& call) {
  const DLDevice device = setup_.allocator.device;
  void* stream = framework_->stream(device);
  const ContextPool::Lease context = contexts_.claim(device.device_id, stream);
  hold(*context, call, true);
  return run(*context, call, context->bind(call.arguments()), stream);
}

void Callee::check(const Call& call) {
  const DLDevice device = setup_.allocator.device;
  if (!is_on_its_device(call)) {
    fail(KS_BAD_ARGUMENT, "it runs on ",
         emulated_arch_ != 0 ? "the emulator" : cat("cuda:", device.device_id));
  }
  if (!has_same_objects(call)) fail(KS_BAD_ARGUMENT, "other inputs were one object at capture");
  if (!has_gradient_flags(call)) {
    fail(KS_BAD_ARGUMENT, "the code reads requires_grad, and other inputs had it at capture");
  }
  const ContextPool::Lease context = contexts_.claim(device.device_id, framework_->stream(device));
  hold(*context, call, true);
  context->check(call.arguments());
}

void bind_callee(nb::module_& module) {
  using namespace nb::literals;
  bind_result(module);
  wrap_captures(capture_if_safe);
  nb::enum_<Leaf>(module, "Leaf")
      .value("Tensor", Leaf::Tensor)
      .value("Int", Leaf::Int)
      .value("Float", Leaf::Float);
  nb::class_<Framework>(module, "Framework")
      .def(nb::init<const nb::type_object&, nb::object, nb::object, nb::object>(), "tensor_type"_a,
           "grad_enabled"_a, "autocast_enabled"_a, "bump_versions"_a)
      .def("admit", &Framework::admit)
      .def(
          "unwrap",
          [](Framework& framework, uintptr_t describe, uintptr_t requires_grad,
             uintptr_t bump_version, size_t tensor_object_bytes, size_t negation_offset,
             uint8_t negation_mask) {
            framework.unwrapped = {std::bit_cast<decltype(Unwrapped::describe)>(describe),
                                   std::bit_cast<decltype(Unwrapped::requires_grad)>(requires_grad),
                                   std::bit_cast<decltype(Unwrapped::bump_version)>(bump_version),
                                   tensor_object_bytes,
                                   negation_offset,
                                   negation_mask};
          },
          "Takes the members of `Unwrapped` in order, or zeros.");
  nb::class_<Allocator>(module, "Allocator")
      .def(
          "__init__",
          [](Allocator* self, int device, nb::object anywhere, nb::object if_current,
             nb::object current_device) {
            new (self) Allocator{{device < 0 ? kDLCPU : kDLCUDA, std::max(device, 0)},
                                 std::move(anywhere),
                                 std::move(if_current),
                                 Query(std::move(current_device))};
          },
          "device"_a, "anywhere"_a, "if_current"_a, "current_device"_a, "The CPU is device -1.");
  nb::class_<Callee>(module, "Callee")
      .def(
          "__init__",
          [](Callee* self, std::shared_ptr<const Op> op, std::shared_ptr<const Framework> framework,
             const Allocator& allocator, const Result& result, std::vector<nb::object> dtypes,
             nb::object view, std::vector<size_t> versioned, const nb::object& check_updates,
             bool avoids_autocast, std::vector<size_t> same_objects, std::vector<bool> new_views,
             std::vector<bool> gradient_flags, std::vector<std::vector<int64_t>> held_strides,
             const nb::object& new_random_state) {
            new (self)
                Callee(std::move(op), std::move(framework),
                       {allocator, result, std::move(dtypes), std::move(view), std::move(versioned),
                        check_updates.is_none() ? nb::object() : check_updates, avoids_autocast,
                        std::move(same_objects), std::move(new_views), std::move(gradient_flags),
                        std::move(held_strides),
                        new_random_state.is_none() ? nb::object() : new_random_state});
          },
          "op"_a, "framework"_a, "allocator"_a, "result"_a, "dtypes"_a, "view"_a, "versioned"_a,
          "check_updates"_a.none(), "avoids_autocast"_a, "same_objects"_a, "new_views"_a,
          "gradient_flags"_a, "held_strides"_a, "new_random_state"_a.none() = nb::none())
      .def(
          "call",
          [](Callee& callee, const nb::list& tensors, const nb::list& scalars, nb::handle held) {
            return with_call(callee.framework(), tensors, scalars, nb::tuple(held),
                             [&](const Call& call) { return callee.call(call); });
          },
          "tensors"_a, "scalars"_a, "held"_a = nb::tuple())
      .def(
          "attempt",
          [](Callee& callee, const nb::list& tensors, const nb::list& scalars, nb::handle held) {
            const nb::object result =
                with_call(callee.framework(), tensors, scalars, nb::tuple(held),
                          [&](const Call& call) { return callee.try_call(call); });
            return result.is_valid() ? result : nb::not_implemented();
          },
          "tensors"_a, "scalars"_a, "held"_a = nb::tuple(),
          "NotImplemented if the op does not accept the call.")
      .def(
          "check",
          [](Callee& callee, const nb::list& tensors, const nb::list& scalars, nb::handle held) {
            with_call(callee.framework(), tensors, scalars, nb::tuple(held),
                      [&](const Call& call) { callee.check(call); });
          },
          "tensors"_a, "scalars"_a, "held"_a = nb::tuple());
}

}  // namespace kernship::core
