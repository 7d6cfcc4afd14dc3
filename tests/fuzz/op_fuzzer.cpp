// The op reader, and all that trusts its verdict: listing, shapes, bounds, TensorRT's layer, and
// runs on the emulated driver. An input is a few choices and then a payload, which gets a header
// that is right unless the choices say that it has its own.
#include <cstring>
#include <optional>

#include "busy_op.hpp"
#include "call.hpp"
#include "emulation/host_driver.hpp"
#include "hosts/node.hpp"
#include "hosts/tensorrt/plugin/layer.hpp"
#include "node_text.hpp"
#include "op/bounds.hpp"
#include "op/cubin.hpp"
#include "op/listing.hpp"
#include "op/text.hpp"
#include "product_op.hpp"
#include "random_op.hpp"
#include "runtime/context.hpp"
#include "sealed.hpp"
#include "struct_op.hpp"
#include "target.hpp"

namespace kernship::fuzz {
namespace {

using namespace core;

// A byte of flags, the GPU, and seven bytes for each of two calls.
constexpr size_t kChoices = 16;
constexpr size_t kPerCall = 7;
constexpr uint8_t kOwnHeader = 1;
// These cost more than all the rest, so an input has to ask for them.
constexpr uint8_t kListing = 2;
constexpr uint8_t kBounds = 4;
constexpr uint8_t kLayer = 8;
constexpr std::array<uint32_t, 4> kArchs{90, 80, 89, 120};

template <typename Body>
std::optional<ks_status> refusal(Body body) {
  try {
    body();
    return std::nullopt;
  } catch (const Failure& failure) {
    require(is_utf8(failure.what()) && *failure.what() != 0, "a refusal gives its reason as text");
    return failure.status();
  }
}

// Appends all that a kernel would get, which reads each parameter to the width in the cubin.
void record(const OpData& op, const EmulatedLaunch& launch, Bytes& log) {
  const auto append = [&](const void* data, size_t bytes) {
    std::copy_n(static_cast<const uint8_t*>(data), bytes, std::back_inserter(log));
  };
  const std::array sizes{launch.grid, launch.block, launch.cluster};
  append(&sizes, sizeof sizes);
  append(&launch.shared_bytes, sizeof launch.shared_bytes);
  for (const Binary& binary : op.binaries) {
    if (binary.entry != launch.entry || Digest::of(binary.cubin) != launch.digest) continue;
    const std::vector<uint32_t> widths = read_kernel_table(binary.cubin, binary.entry).param_bytes;
    for (size_t i = 0; i < widths.size(); ++i) append(launch.params[i], widths[i]);
    return;
  }
}

class Runner {
 public:
  Runner(std::shared_ptr<const Op> op, uint32_t arch) : op_(std::move(op)) {
    start_emulation({{.arch = arch}},
                    [this](const EmulatedLaunch& launch) { record(op_->data(), launch, log_); });
  }
  ~Runner() { stop_emulation(); }
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  // On a context that has served the earlier calls, and on a fresh one.
  bool run(std::span<const uint8_t> choices, bool with_bounds) {
    Call call(op_->data(), choices);
    bool ran = false;
    refusal([&] {
      Binding shapes(op_);
      shapes.bind(call.arguments());
      const bool small = call.allocate(shapes);
      if (!kept_) kept_.emplace(op_, 0);
      const size_t bytes = kept_->bind(call.arguments());
      if (with_bounds) check_bound(bytes);
      if (!small || bytes > kMostBytes) return;
      void* workspace = call.memory(bytes, 0);
      const auto first = launch(*kept_, call, workspace, bytes);
      Context fresh(op_, 0);
      require(launch(fresh, call, workspace, bytes) == first, "a context's past changes nothing");
      check_untouched(call, shapes);
      ran = !first.first;
    });
    return ran;
  }

 private:
  std::pair<std::optional<ks_status>, Bytes> launch(Context& context, const Call& call,
                                                    void* workspace, size_t bytes) {
    log_.clear();
    const auto status = refusal([&] {
      context.hold(call.held);
      context.run(call.arguments(), call.outputs, workspace, bytes, nullptr);
    });
    require(!status || status == KS_DRIVER_ERROR || log_.empty(), "a refusal launches nothing");
    return {status, log_};
  }

  void check_bound(size_t needed) const {
    const OpData& op = op_->data();
    SymbolRanges ranges = declared_ranges(op);
    for (size_t s = 0; s < ranges.size(); ++s) {
      // Capture guards these itself.
      if (op.symbols[s].kind == SymbolKind::Arch) ranges[s] = {0, 120, 1};
      if (op.symbols[s].kind == SymbolKind::DeviceArch) ranges[s] = {0, 120, 1};
      if (op.symbols[s].kind == SymbolKind::Multiprocessors) ranges[s] = {1, 132, 1};
    }
    refusal([&] {
      require(std::cmp_less_equal(needed, workspace_bound(op, ranges)), "the bound covers a call");
    });
  }

  void check_untouched(const Call& call, const Binding& shapes) const {
    const OpData& op = op_->data();
    const auto is_untouched = [&](const DLTensor& tensor, size_t buffer) {
      const std::span data(static_cast<const uint8_t*>(tensor.data), shapes.extent(buffer));
      return std::ranges::count(data, 0x5a) == shapes.extent(buffer);
    };
    for (size_t i = 0; i < op.held.size(); ++i) {
      require(op.held[i].written || is_untouched(call.held[i], first_held(op) + i),
              "no weight changes");
    }
    const std::vector<Input>& inputs = op.inputs;
    if (std::ranges::any_of(inputs, [](const Input& input) { return input.same_as >= 0; })) return;
    for (size_t i = 0; i < inputs.size(); ++i) {
      require(inputs[i].access == Access::Write || is_untouched(call.inputs[i], i),
              "only an input that is declared as written changes");
    }
  }

  std::shared_ptr<const Op> op_;
  std::optional<Context> kept_;
  Bytes log_;
};

// TensorRT's shapes, evaluated at once.
class Numbers final : public trt::Algebra {
 public:
  Term constant(int64_t value) override { return &values_.emplace_back(Value::of(value)); }
  Term apply(trt::Operation operation, Term a, Term b) override {
    using enum ExprKind;
    constexpr std::array kKinds{Add, Mul, Max, Min, Sub, Eq, Lt, FloorDiv, CeilDiv};
    return &values_.emplace_back(
        core::apply(kKinds.at(static_cast<size_t>(operation)), value(a), value(b)));
  }
  static Value value(Term term) { return *static_cast<const Value*>(term); }

 private:
  std::deque<Value> values_;
};

void check_layer(const std::shared_ptr<const Op>& op, std::span<const uint8_t> choices) {
  const OpData& data = op->data();
  const trt::Layer layer(base64(op->serialize()), 0);
  const Call call(data, choices);
  Binding binding(op);
  binding.bind(call.arguments());
  Numbers numbers;
  std::vector<trt::Algebra::Shape> shapes;
  for (const DLTensor& input : call.inputs) {
    trt::Algebra::Shape& shape = shapes.emplace_back();
    for (int32_t dim = 0; dim < input.ndim; ++dim)
      shape.push_back(numbers.constant(input.shape[dim]));
  }
  const ks_scalar* scalar = call.arguments().scalars.data();
  for (const Symbol& symbol : data.symbols) {
    if (!is_scalar(symbol)) continue;
    int64_t extent = 0;
    if (__builtin_sub_overflow(scalar++->int_value, carrier_origin(symbol), &extent)) return;
    shapes.insert(shapes.end(), carriers_of(symbol),
                  {numbers.constant(0), numbers.constant(extent)});
  }
  for (size_t i = 0; i < data.outputs.size(); ++i) {
    const ks_layout layout = binding.output_layout(i);
    const trt::Algebra::Shape shape = layer.output_shape(i, shapes, numbers);
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      const Value size = Numbers::value(shape[dim]);
      require(!size.valid || size.bits == layout.shape[dim], "TensorRT infers the op's own shapes");
    }
  }
}

// A view of a written input, twins, an input that is only a shape, sizes that take TensorRT some
// work, and two architectures with PTX.
OpData signature_op() {
  using enum ExprKind;
  OpData op = small_op();
  const uint32_t four = constant(op, 4);
  const uint32_t quarter =
      expr(op, Ceil, expr(op, FDiv, expr(op, ToFloat, kN), expr(op, ToFloat, four)));
  const uint32_t arch = symbol(op, "arch", SymbolKind::Arch, 80, 90);
  op.inputs = {{{}, "x", kDLFloat, 32, {kN}, {kOne}, Access::Write},
               {{}, "twin", kDLFloat, 32, {kN}, {kOne}, Access::Read, 0, 0},
               {{}, "shape", kDLInt, 8, {kZero, kN}, {kN, kOne}, Access::ShapeOnly}};
  op.outputs = {{{}, "view", kDLFloat, 32, {kN}, {kOne}, 0, kZero},
                {{}, "a", kDLInt, 64, {expr(op, NextPow2, quarter)}, {kOne}},
                {{}, "b", kDLFloat, 16, {expr(op, Pow, four, expr(op, BitAnd, kN, kOne))}, {kOne}}};
  op.archs = {80, 90};
  op.binaries.push_back({{}, "k", 80, cubin({8, 2}, 80), ".version 8.0", "def k(): pass"});
  op.binaries[0].ptx = ".version 8.7";
  Alternative earlier = general(op);
  earlier.binary = 1;
  earlier.guard = expr(op, Lt, arch, constant(op, 90));
  op.variants[0].steps[0].alternatives.push_back(earlier);
  op.metadata = "{}";
  return op;
}

// A batch of products of halves, whose result is then copied into state.
OpData state_op() {
  OpData op = product_op();
  op.held.push_back({{}, "state", kDLFloat, 32, {4, 2}, {1, 4}, true, 16});
  op.weights_file = "weights.safetensors";
  ProductData& product = product_of(op);
  product.scratch = 5;
  product.batches = constant(op, 2);
  product.matrices[3].role = MatrixRole::Addend;
  product.matrices[3].start = {0, kZero};
  product.matrices[3].leading = product.depth;
  product.matrices[2].batch_stride = expr(op, ExprKind::Mul, kN, product.columns);
  for (Matrix& matrix : product.matrices) matrix.dtype_bits = 16;
  op.variants[0].steps.push_back(
      {{}, StepKind::Copy, "copy", "", {}, {4, kZero}, {1, kZero}, constant(op, 8)});
  return op;
}

// With every field present, since a change of bytes cannot add one.
Bytes payload_of(const OpData& op) {
  flatbuffers::FlatBufferBuilder builder;
  builder.ForceDefaults(true);
  builder.Finish(fb::Op::Pack(builder, &op));
  return {builder.GetBufferPointer(), builder.GetBufferPointer() + builder.GetSize()};
}

}  // namespace

std::vector<Bytes> seeds() {
  std::vector<Bytes> inputs;
  const auto add = [&](const Bytes& op, uint8_t flags, uint8_t gpu) {
    inputs.push_back({flags, gpu, 4, 8, 7, 7, 40, 0, 0, 20, 8, 7, 7, 40, 0, 0});
    inputs.back().insert(inputs.back().end(), op.begin(), op.end());
  };
  for (const OpData& op : {small_op(), busy_op(), struct_op(), signature_op(), random_op()}) {
    for (const uint8_t flags : {uint8_t{0}, kListing, kBounds, kLayer})
      add(payload_of(op), flags, 0);
  }
  for (const OpData& op : {product_op(), state_op()}) {
    for (const uint8_t flags : {uint8_t{0}, kListing, kBounds}) add(payload_of(op), flags, 0);
  }
  for (size_t gpu = 1; gpu < kArchs.size(); ++gpu) add(payload_of(signature_op()), 0, gpu);
  for (const OpData& op : {small_op(), random_op()}) add(Op::build(op)->serialize(), kOwnHeader, 0);
  return inputs;
}

bool exercise(std::span<const uint8_t> input) {
  if (input.size() < kChoices) return false;
  const auto asks = [&](uint8_t flag) { return (input[0] & flag) != 0; };
  const std::span<const uint8_t> rest = input.subspan(kChoices);
  std::shared_ptr<const Op> op;
  if (const auto status =
          refusal([&] { op = asks(kOwnHeader) ? Op::parse(rest) : Op::parse(sealed(rest)); })) {
    require(status == KS_BAD_OP, "a bad op is KS_BAD_OP");
    return false;
  }
  if (asks(kListing)) {
    const Bytes saved = op->serialize();
    require(Op::parse(saved)->serialize() == saved, "an op survives saving and loading");
    std::string text = listing(op->data());
    std::erase(text, '\n');
    require(is_utf8(text) && !has_controls(text), "a listing is plain text");
  }
  if (asks(kLayer)) refusal([&] { check_layer(op, input.subspan(2, kPerCall)); });
  Runner runner(op, kArchs[input[1] % kArchs.size()]);
  const bool first = runner.run(input.subspan(2, kPerCall), asks(kBounds));
  return runner.run(input.subspan(2 + kPerCall, kPerCall), false) || first;
}

}  // namespace kernship::fuzz
