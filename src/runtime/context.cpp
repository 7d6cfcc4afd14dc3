#include "runtime/context.hpp"

#include <algorithm>
#include <cstring>

#include "op/listing.hpp"

namespace kernship::core {
namespace {

bool must_be_disjoint(const OpData& op, uint32_t earlier, uint32_t later) {
  if (later >= op.inputs.size()) return true;
  const Input& a = op.inputs[earlier];
  const Input& b = op.inputs[later];
  return a.storage != b.storage && (a.access == Access::Write || b.access == Access::Write);
}

bool overlap(uint64_t a, int64_t a_bytes, uint64_t b, int64_t b_bytes) {
  return a < b + b_bytes && b < a + a_bytes && a_bytes != 0 && b_bytes != 0;
}

bool same_device(DLDevice a, DLDevice b) {
  return a.device_type == b.device_type && a.device_id == b.device_id;
}

std::string device_text(DLDevice device) {
  if (device.device_type == kDLCPU) return "the CPU";
  if (device.device_type == kDLCUDA) return cat("cuda:", device.device_id);
  return cat("a device of DLPack type ", static_cast<int>(device.device_type));
}

}  // namespace

Context::Context(std::shared_ptr<const Op> op, int device)
    : binding_(std::move(op)),
      device_(Device::open(device)),
      modules_(load_modules(binding_.op(), device_)),
      plan_(binding_, device_, modules_),
      random_(binding_.op(), device_),
      tensor_device_{device_.driver->emulated ? kDLCPU : kDLCUDA, device_.ordinal},
      held_(binding_, tensor_device_),
      holds_tensors_(!binding_.op().held.empty()),
      num_outputs_(binding_.op().outputs.size()) {
  binding_.set_device(modules_.arch, device_.arch, device_.multiprocessors);
  const OpData& data = binding_.op();
  const size_t inputs = data.inputs.size();
  for (uint32_t buffer = 0; buffer < first_held(data); ++buffer) {
    if (buffer < inputs ? data.inputs[buffer].access == Access::ShapeOnly
                        : data.outputs[buffer - inputs].input >= 0) {
      continue;
    }
    for (const uint32_t earlier : accessed_) {
      if (must_be_disjoint(data, earlier, buffer)) disjoint_.emplace_back(earlier, buffer);
    }
    if (buffer < inputs && data.inputs[buffer].same_as >= 0) {
      twins_.emplace_back(data.inputs[buffer].same_as, buffer);
    }
    accessed_.push_back(buffer);
  }
}

size_t Context::bind(const Arguments& arguments) {
  binding_.bind(arguments);
  plan_.update();
  return plan_.workspace_bytes();
}

bool Context::bind_held(std::span<const DLTensor> tensors, bool loud) {
  const uint64_t before = held_.generation();
  if (!held_.bind(tensors, loud)) return false;
  if (held_.generation() != before) plan_.hold(held_.addresses());
  return true;
}

bool Context::check_against_held(size_t buffers, bool loud) {
  const OpData& op = binding_.op();
  if (!held_.is_bound()) {
    if (!loud) return false;
    fail(KS_BAD_ARGUMENT, op.name, ": its weights and state are not bound");
  }
  for (const uint32_t buffer : accessed_) {
    if (buffer >= buffers) break;
    const bool written = buffer >= op.inputs.size() || op.inputs[buffer].access == Access::Write;
    if (const auto held =
            held_.clash(plan_.addresses()[buffer], binding_.extent(buffer), written)) {
      if (!loud) return false;
      binding_.refuse(buffer_name(op, buffer), " and ", op.held[*held].name,
                      " overlap in memory and one is written");
    }
  }
  return true;
}

inline bool Context::check_overlaps(size_t buffers, bool loud) {
  if (holds_tensors_ && !check_against_held(buffers, loud)) return false;
  const std::span<CUdeviceptr> at = plan_.addresses();
  for (const auto& [a, b] : disjoint_) {
    if (b < buffers && overlap(at[a], binding_.extent(a), at[b], binding_.extent(b))) {
      if (!loud) return false;
      binding_.refuse(buffer_name(binding_.op(), a), " and ", buffer_name(binding_.op(), b),
                      " overlap in memory and one is written; they were apart at capture");
    }
  }
  for (const auto& [a, b] : twins_) {
    if (at[a] != at[b]) {
      if (!loud) return false;
      binding_.refuse(buffer_name(binding_.op(), a), " and ", buffer_name(binding_.op(), b),
                      " were one tensor at capture and must be one in every call");
    }
  }
  return true;
}

inline bool Context::check_input_overlaps(std::span<const DLTensor> inputs, bool loud) {
  std::ranges::transform(inputs, plan_.addresses().begin(), address_of);
  return check_overlaps(inputs.size(), loud);
}

void Context::check(const Arguments& arguments) {
  bind(arguments);
  check_input_overlaps(arguments.tensors, true);
}

std::optional<size_t> Context::try_bind(const Arguments& arguments) {
  if (!binding_.accepts(arguments) || !check_input_overlaps(arguments.tensors, false)) {
    return std::nullopt;
  }
  plan_.update();
  return plan_.workspace_bytes();
}

inline void Context::take_address(size_t buffer, const DLTensor& tensor) {
  const uint64_t address = address_of(tensor);
  plan_.addresses()[buffer] = address;
  const bool usable = address != 0 && (address & (element_bytes(tensor.dtype) - 1)) == 0;
  if (!same_device(tensor.device, tensor_device_) || (!usable && binding_.extent(buffer) != 0)) {
    refuse_address(buffer, tensor);
  }
}

void Context::refuse_address(size_t buffer, const DLTensor& tensor) const {
  const std::string name = buffer_name(binding_.op(), buffer);
  if (!same_device(tensor.device, tensor_device_)) {
    fail(KS_BAD_ARGUMENT, binding_.op().name, ": ", name, " must be on device ", device_.ordinal,
         " (", device_.name, "), and is on ", device_text(tensor.device));
  }
  binding_.refuse(name,
                  address_of(tensor) == 0 ? " has no data" : " is not aligned to its element size");
}

void Context::check_workspace(CUdeviceptr workspace, size_t bytes) {
  const size_t needed = plan_.workspace_bytes();
  if (bytes < needed || workspace == 0) {
    binding_.refuse("the workspace must hold ", needed, " bytes, got ", workspace == 0 ? 0 : bytes);
  }
  if (workspace % kAlignment != 0) binding_.refuse("the workspace must be aligned to 256 bytes");
  for (const uint32_t buffer : accessed_) {
    if (overlap(plan_.addresses()[buffer], binding_.extent(buffer), workspace,
                static_cast<int64_t>(needed))) {
      binding_.refuse(buffer_name(binding_.op(), buffer), " overlaps the workspace");
    }
  }
  if (const auto held = held_.clash(workspace, static_cast<int64_t>(needed), true)) {
    binding_.refuse(binding_.op().held[*held].name, " overlaps the workspace");
  }
}

// All ones is NaN in every float type, so a read of unwritten memory shows in the result.
void Context::poison(void* workspace) {
  for (const uint32_t buffer : accessed_) {
    if (buffer >= binding_.op().inputs.size() && binding_.extent(buffer) > 0) {
      std::memset(std::bit_cast<void*>(plan_.addresses()[buffer]), 0xff, binding_.extent(buffer));
    }
  }
  if (plan_.workspace_bytes() > 0) std::memset(workspace, 0xff, plan_.workspace_bytes());
}

void Context::run(const Arguments& arguments, std::span<const DLTensor> outputs, void* workspace,
                  size_t workspace_bytes, void* stream) {
  if (outputs.size() != num_outputs_) {
    fail(KS_BAD_ARGUMENT, binding_.op().name, ": expected ", num_outputs_, " outputs, got ",
         outputs.size());
  }
  binding_.bind(arguments, outputs);
  launch(arguments.tensors, outputs, workspace, workspace_bytes, stream);
}

void Context::run_bound(std::span<const DLTensor> inputs, std::span<const DLTensor> outputs,
                        void* workspace, size_t workspace_bytes, void* stream) {
  if (!outputs.empty()) binding_.place(inputs, outputs);
  launch(inputs, outputs, workspace, workspace_bytes, stream);
}

void Context::launch(std::span<const DLTensor> inputs, std::span<const DLTensor> outputs,
                     void* workspace, size_t workspace_bytes, void* stream) {
  plan_.update();
  for (const size_t buffer : accessed_) {
    const bool input = buffer < inputs.size();
    const DLTensor& tensor = input ? inputs[buffer] : outputs[buffer - inputs.size()];
    if (!input) binding_.check_output(buffer, tensor);
    take_address(buffer, tensor);
  }
  const auto base = std::bit_cast<CUdeviceptr>(workspace);
  if (plan_.workspace_bytes() > 0) check_workspace(base, workspace_bytes);
  check_overlaps(inputs.size() + outputs.size(), true);
  if (device_.driver->emulated) poison(workspace);
  const ContextScope scope(device_);
  plan_.enqueue(base, random_.state(), static_cast<CUstream>(stream));
}

}  // namespace kernship::core
