#include "runtime/context.hpp"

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
      plan_(binding_, device_, modules_) {
  binding_.set_device(modules_.arch, device_.multiprocessors);
  const OpData& data = binding_.op();
  const size_t inputs = data.inputs.size();
  for (uint32_t buffer = 0; buffer < first_temporary(data); ++buffer) {
    if (buffer < inputs ? data.inputs[buffer].access == Access::ShapeOnly
                        : data.outputs[buffer - inputs].input >= 0) {
      continue;
    }
    for (const uint32_t earlier : accessed_) {
      if (must_be_disjoint(data, earlier, buffer)) disjoint_.emplace_back(earlier, buffer);
    }
    accessed_.push_back(buffer);
  }
}

size_t Context::bind(const Arguments& arguments) {
  binding_.bind(arguments);
  plan_.update();
  return plan_.workspace_bytes();
}

void Context::take_address(size_t buffer, const DLTensor& tensor) {
  const uint64_t address = address_of(tensor);
  plan_.addresses()[buffer] = address;
  const DLDevice expected = tensor_device();
  if (tensor.device.device_type != expected.device_type ||
      tensor.device.device_id != expected.device_id) {
    fail(KS_BAD_ARGUMENT, binding_.op().name, ": ", buffer_name(binding_.op(), buffer),
         " must be on device ", expected.device_id, " (", device_.name, "), and is on ",
         device_text(tensor.device));
  }
  if (binding_.extent(buffer) != 0 &&
      (address == 0 || (address & (tensor.dtype.bits / 8 - 1)) != 0)) {
    binding_.refuse(buffer_name(binding_.op(), buffer),
                    address == 0 ? " has no data" : " is not aligned to its element size");
  }
}

void Context::check_overlaps(CUdeviceptr workspace) {
  const OpData& op = binding_.op();
  const std::span<CUdeviceptr> at = plan_.addresses();
  for (const auto& [a, b] : disjoint_) {
    if (overlap(at[a], binding_.extent(a), at[b], binding_.extent(b))) {
      binding_.refuse(buffer_name(op, a), " and ", buffer_name(op, b),
                      " overlap in memory and one is written; they were apart at capture");
    }
  }
  const auto workspace_bytes = static_cast<int64_t>(plan_.workspace_bytes());
  for (const uint32_t buffer : accessed_) {
    if (overlap(at[buffer], binding_.extent(buffer), workspace, workspace_bytes)) {
      binding_.refuse(buffer_name(op, buffer), " overlaps the workspace");
    }
    const int32_t twin = buffer < op.inputs.size() ? op.inputs[buffer].same_as : -1;
    if (twin >= 0 && at[twin] != at[buffer]) {
      binding_.refuse(buffer_name(op, twin), " and ", buffer_name(op, buffer),
                      " were one tensor at capture and must be one in every call");
    }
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
  const OpData& op = binding_.op();
  if (outputs.size() != op.outputs.size()) {
    fail(KS_BAD_ARGUMENT, op.name, ": expected ", op.outputs.size(), " outputs, got ",
         outputs.size());
  }
  binding_.bind(arguments, outputs);
  plan_.update();
  const size_t inputs = op.inputs.size();
  for (const uint32_t buffer : accessed_) {
    if (buffer >= inputs) binding_.check_output(buffer - inputs, outputs[buffer - inputs]);
    take_address(buffer, buffer < inputs ? arguments.tensors[buffer] : outputs[buffer - inputs]);
  }
  const auto base = std::bit_cast<CUdeviceptr>(workspace);
  if (const size_t needed = plan_.workspace_bytes(); needed > 0) {
    if (workspace_bytes < needed || base == 0) {
      binding_.refuse("the workspace must hold ", needed, " bytes, got ",
                      base == 0 ? 0 : workspace_bytes);
    }
    if (base % kAlignment != 0) binding_.refuse("the workspace must be aligned to 256 bytes");
  }
  check_overlaps(base);
  if (device_.driver->emulated) poison(workspace);
  const ContextScope scope(device_);
  plan_.enqueue(base, static_cast<CUstream>(stream));
}

}  // namespace kernship::core
