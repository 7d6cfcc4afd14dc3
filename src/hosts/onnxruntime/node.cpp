#include "hosts/onnxruntime/node.hpp"

#include <core/providers/cuda/cuda_resource.h>

#include <string>

#include "hosts/node.hpp"

namespace kernship::core {
namespace {

// The tactics that may follow the op are for TensorRT to time.
std::shared_ptr<const Op> read_op(const OrtApi& api, const OrtKernelInfo* info) {
  size_t size = 0;
  check(api, api.KernelInfoGetAttribute_string(info, "op", nullptr, &size));
  std::string text(size, '\0');
  check(api, api.KernelInfoGetAttribute_string(info, "op", text.data(), &size));
  text.pop_back();
  return read_node_op(std::string_view(text).substr(0, text.find(kOpSeparator)));
}

DLDataType dtype_of(ONNXTensorElementDataType type) {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: return {kDLFloat, 32, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16: return {kDLFloat, 16, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE: return {kDLFloat, 64, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16: return {kDLBfloat, 16, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8: return {kDLInt, 8, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16: return {kDLInt, 16, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32: return {kDLInt, 32, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64: return {kDLInt, 64, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8: return {kDLUInt, 8, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16: return {kDLUInt, 16, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32: return {kDLUInt, 32, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64: return {kDLUInt, 64, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL: return {kDLBool, 8, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN: return {kDLFloat8_e4m3fn, 8, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FNUZ: return {kDLFloat8_e4m3fnuz, 8, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2: return {kDLFloat8_e5m2, 8, 1};
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2FNUZ: return {kDLFloat8_e5m2fnuz, 8, 1};
    default: fail(KS_BAD_ARGUMENT, "ONNX element type ", static_cast<int>(type), " is unsupported");
  }
}

DLTensor tensor_of(const OrtApi& api, const OrtValue* value, NodeCall::Shape& shape) {
  OrtTensorTypeAndShapeInfo* raw = nullptr;
  check(api, api.GetTensorTypeAndShape(value, &raw));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(api.ReleaseTensorTypeAndShapeInfo)>
      info(raw, api.ReleaseTensorTypeAndShapeInfo);
  ONNXTensorElementDataType type{};
  size_t rank = 0;
  check(api, api.GetTensorElementType(raw, &type));
  check(api, api.GetDimensionsCount(raw, &rank));
  if (rank > shape.size()) fail(KS_BAD_ARGUMENT, "a tensor has ", rank, " dimensions");
  check(api, api.GetDimensions(raw, shape.data(), rank));
  DLTensor result{
      nullptr, {kDLCPU, 0}, static_cast<int32_t>(rank), dtype_of(type), shape.data(), nullptr, 0};
  check(api, api.GetTensorMutableData(const_cast<OrtValue*>(value), &result.data));
  const OrtMemoryInfo* memory = nullptr;
  OrtMemoryInfoDeviceType place{};
  check(api, api.GetTensorMemoryInfo(value, &memory));
  api.MemoryInfoGetDeviceType(memory, &place);
  result.device.device_type = place == OrtMemoryInfoDeviceType_GPU ? kDLCUDA : kDLCPU;
  if (place == OrtMemoryInfoDeviceType_GPU) {
    check(api, api.MemoryInfoGetId(memory, &result.device.device_id));
  }
  return result;
}

DLTensor input_of(const OrtApi& api, OrtKernelContext* call, size_t index, NodeCall::Shape& kept) {
  const OrtValue* value = nullptr;
  check(api, api.KernelContext_GetInput(call, index, &value));
  if (value == nullptr) fail(KS_BAD_OP, "the node lacks input ", index);
  return tensor_of(api, value, kept);
}

DLTensor allocate(const OrtApi& api, OrtKernelContext* call, size_t index,
                  std::span<const int64_t> shape, NodeCall::Shape& kept) {
  OrtValue* value = nullptr;
  check(api, api.KernelContext_GetOutput(call, index, shape.data(), shape.size(), &value));
  if (value == nullptr) fail(KS_BAD_OP, "the node lacks output ", index);
  return tensor_of(api, value, kept);
}

int provider_device(const OrtApi& api, OrtKernelContext* call) {
  void* id = nullptr;
  check(api, api.KernelContext_GetResource(call, ORT_CUDA_RESOURCE_VERSION,
                                           CudaResource::device_id_t, &id));
  // The provider returns the number itself in place of a pointer.
  return static_cast<int16_t>(std::bit_cast<intptr_t>(id));
}

}  // namespace

void check(const OrtApi& api, OrtStatus* status) {
  if (status == nullptr) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  fail(KS_BAD_ARGUMENT, message);
}

OrtNode::OrtNode(const OrtApi& api, const OrtKernelInfo* info, bool on_cpu)
    : api_(api), on_cpu_(on_cpu), op_(read_op(api, info)), contexts_(op_) {
  const OpData& op = op_->data();
  if (on_cpu != (Driver::emulator() != nullptr)) {
    fail(KS_UNSUPPORTED, op.name,
         on_cpu ? ": this node needs CUDAExecutionProvider, and the session put it on the CPU. "
                  "Install onnxruntime-gpu and list that provider, or use kernship.emulate()"
                : ": under kernship.emulate() a session must use CPUExecutionProvider alone");
  }
}

void OrtNode::compute(OrtKernelContext* raw) {
  thread_local NodeCall call;
  const OpData& op = op_->data();
  size_t count = 0;
  check(api_, api_.KernelContext_GetOutputCount(raw, &count));
  if (count != op.outputs.size() + 1) {
    fail(KS_BAD_OP, op.name, ": the node must have ", op.outputs.size() + 1, " outputs");
  }
  call.begin(op);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    call.inputs[i] = input_of(api_, raw, i, call.input_shape(i));
  }
  const Arguments arguments = call.arguments();
  void* stream = nullptr;
  if (!on_cpu_) check(api_, api_.KernelContext_GetGPUComputeStream(raw, &stream));
  const ContextPool::Lease context =
      contexts_.claim(on_cpu_ ? 0 : provider_device(api_, raw), stream);
  const size_t bytes = context->bind(arguments);
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    const ks_layout layout = context->binding().output_layout(i);
    call.outputs[i] =
        allocate(api_, raw, i, {layout.shape, op.outputs[i].sizes.size()}, call.output_shape(i));
  }
  // The workspace is an output so that a replayed CUDA graph, which skips this call, still owns it.
  const auto words = static_cast<int64_t>(padded_workspace(bytes) / sizeof(int32_t));
  NodeCall::Shape shape{};
  const DLTensor workspace = allocate(api_, raw, op.outputs.size(), {&words, 1}, shape);
  call.run(*context, arguments, bytes, workspace.data, words * (workspace.dtype.bits / 8), stream);
}

}  // namespace kernship::core
