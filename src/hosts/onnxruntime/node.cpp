#include "hosts/onnxruntime/node.hpp"

#include <core/providers/cuda/cuda_resource.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <mutex>

namespace kernship::core {
namespace {

std::vector<uint8_t> decode_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::array<int, 256> values{};
  values.fill(-1);
  for (int i = 0; i < 64; ++i) values[static_cast<uint8_t>(kDigits[i])] = i;
  std::vector<uint8_t> bytes;
  bytes.reserve(text.size() / 4 * 3);
  uint32_t pending = 0;
  int bits = 0;
  for (const char digit : text.substr(0, text.find_last_not_of('=') + 1)) {
    const int value = values[static_cast<uint8_t>(digit)];
    if (value < 0) fail(KS_BAD_OP, "the node's attribute 'op' is not base64");
    pending = (pending << 6) | static_cast<uint32_t>(value);
    bits += 6;
    if (bits >= 8) bytes.push_back(static_cast<uint8_t>(pending >> (bits -= 8)));
  }
  return bytes;
}

// The layers of a model repeat the same few ops, which are parsed and kept once.
std::shared_ptr<const Op> read_op(const OrtApi& api, const OrtKernelInfo* info) {
  size_t size = 0;
  check(api, api.KernelInfoGetAttribute_string(info, "op", nullptr, &size));
  std::string text(size, '\0');
  check(api, api.KernelInfoGetAttribute_string(info, "op", text.data(), &size));
  text.pop_back();
  static std::mutex mutex;
  static auto& known = *new std::map<Digest, std::weak_ptr<const Op>>;
  const Digest digest = Digest::of({reinterpret_cast<const uint8_t*>(text.data()), text.size()});
  const std::scoped_lock lock(mutex);
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const Op> op = known[digest].lock();
  if (!op) known[digest] = op = Op::parse(decode_base64(text));
  return op;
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
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2: return {kDLFloat8_e5m2, 8, 1};
    default: fail(KS_BAD_ARGUMENT, "ONNX element type ", static_cast<int>(type), " is unsupported");
  }
}

using Shape = std::array<int64_t, KS_MAX_RANK>;

// The tensors of one call. Kept per thread so that a steady call allocates nothing of its own.
class Call {
 public:
  void begin(const OrtApi& api, OrtKernelContext* call, const OpData& op) {
    api_ = &api;
    call_ = call;
    shapes_.resize(first_temporary(op));
    inputs.resize(op.inputs.size());
    outputs.resize(op.outputs.size());
    size_t count = 0;
    check(api, api.KernelContext_GetOutputCount(call, &count));
    if (count != op.outputs.size() + 1) {
      fail(KS_BAD_OP, op.name, ": the node must have ", op.outputs.size() + 1, " outputs");
    }
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = tensor(input(i + 1), shapes_[i]);
    read_scalars(op);
  }

  [[nodiscard]] const OrtValue* input(size_t index) const {
    const OrtValue* value = nullptr;
    check(*api_, api_->KernelContext_GetInput(call_, index, &value));
    if (value == nullptr) fail(KS_BAD_OP, "the node lacks input ", index);
    return value;
  }

  DLTensor allocate(size_t index, std::span<const int64_t> shape, Shape& kept) const {
    OrtValue* value = nullptr;
    check(*api_, api_->KernelContext_GetOutput(call_, index, shape.data(), shape.size(), &value));
    if (value == nullptr) fail(KS_BAD_OP, "the node lacks output ", index);
    return tensor(value, kept);
  }

  Shape& output_shape(size_t index) { return shapes_[inputs.size() + index]; }

  std::vector<DLTensor> inputs;
  std::vector<DLTensor> outputs;
  std::vector<ks_scalar> scalars;

 private:
  DLTensor tensor(const OrtValue* value, Shape& shape) const {
    const OrtApi& api = *api_;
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

  void read_scalars(const OpData& op) {
    scalars.clear();
    const auto count = std::ranges::count_if(op.symbols, is_scalar);
    if (count == 0) return;
    Shape shape{};
    const DLTensor list = tensor(input(0), shape);
    if (list.ndim != 1 || shape[0] != count || list.device.device_type != kDLCPU) {
      fail(KS_BAD_ARGUMENT, op.name, ": expected ", count, " scalars in host memory");
    }
    const auto* next = static_cast<const double*>(list.data);
    for (const Symbol& symbol : op.symbols) {
      if (!is_scalar(symbol)) continue;
      const double value = *next++;
      const bool whole = symbol.kind == SymbolKind::IntScalar && value == std::floor(value) &&
                         std::fabs(value) <= 0x1p53;
      scalars.push_back({whole ? 0 : 1, whole ? static_cast<int64_t>(value) : 0, value});
    }
  }

  const OrtApi* api_ = nullptr;
  OrtKernelContext* call_ = nullptr;
  std::vector<Shape> shapes_;
};

int provider_device(const OrtApi& api, OrtKernelContext* call) {
  void* id = nullptr;
  check(api, api.KernelContext_GetResource(call, ORT_CUDA_RESOURCE_VERSION,
                                           CudaResource::device_id_t, &id));
  // The provider returns the number itself in place of a pointer.
  return static_cast<int16_t>(std::bit_cast<intptr_t>(id));
}

// ONNX values are immutable, so an op that works in place works on its output. The two are one
// buffer where the planner or the caller's binding has made them so; otherwise this copies.
void move_to_output(const Context& context, size_t index, Call& call, void* stream) {
  const Binding& binding = context.binding();
  const int32_t source = binding.op().outputs[index].input;
  DLTensor& input = call.inputs[source];
  const DLTensor& output = call.outputs[index];
  const int64_t bytes = binding.extent(source);
  if (binding.extent(call.inputs.size() + index) != bytes ||
      output.dtype.bits != binding.op().outputs[index].dtype_bits) {
    fail(KS_BAD_OP, binding.op().name, ": an in-place output must cover its whole input");
  }
  if (output.data != input.data && bytes > 0) {
    const Driver& driver = *context.device().driver;
    const ContextScope scope(context.device());
    driver.check(driver.cuMemcpyDtoDAsync(address_of(output), address_of(input), bytes,
                                          static_cast<CUstream>(stream)),
                 "copying an input that is updated in place");
  }
  input.data = output.data;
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
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (op.inputs[i].access == Access::Write &&
        std::ranges::count(op.outputs, static_cast<int32_t>(i), &Output::input) != 1) {
      fail(KS_BAD_OP, op.name, ": ", op.inputs[i].name, " is written, so it must be one output");
    }
  }
}

void OrtNode::compute(OrtKernelContext* raw) {
  thread_local Call call;
  const OpData& op = op_->data();
  call.begin(api_, raw, op);
  const Arguments arguments{call.inputs, call.scalars};
  void* stream = nullptr;
  if (!on_cpu_) check(api_, api_.KernelContext_GetGPUComputeStream(raw, &stream));
  const ContextPool::Lease context = contexts_.claim(on_cpu_ ? 0 : provider_device(api_, raw));
  const size_t bytes = context->bind(arguments);
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    const ks_layout layout = context->binding().output_layout(i);
    call.outputs[i] =
        call.allocate(i, {layout.shape, op.outputs[i].sizes.size()}, call.output_shape(i));
    if (layout.input >= 0) move_to_output(*context, i, call, stream);
  }
  // The workspace is an output so that a replayed CUDA graph, which skips this call, still owns it.
  // It has slack because ONNX Runtime promises less alignment than an op needs.
  const auto padded = static_cast<int64_t>(bytes == 0 ? 0 : bytes + kAlignment);
  Shape shape{};
  void* workspace = call.allocate(op.outputs.size(), {&padded, 1}, shape).data;
  size_t room = padded;
  std::align(kAlignment, bytes, workspace, room);
  context->run(arguments, call.outputs, workspace, room, stream);
}

}  // namespace kernship::core
