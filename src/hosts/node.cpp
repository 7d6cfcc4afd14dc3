#include "hosts/node.hpp"

#include <algorithm>
#include <map>
#include <mutex>

namespace kernship::core {
namespace {

// A double's sign and exponent, then the halves of its fraction. TensorRT 8 has 32-bit extents.
constexpr std::array kFloatWordBits{12, 26, 26};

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

void check_written_inputs(const OpData& op) {
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (op.inputs[i].access == Access::Write &&
        std::ranges::count(op.outputs, static_cast<int32_t>(i), &Output::input) != 1) {
      fail(KS_BAD_OP, op.name, ": ", op.inputs[i].name, " is written, so it must be one output");
    }
  }
}

int64_t carried(const OpData& op, const Symbol& symbol, const DLTensor& carrier) {
  if (carrier.ndim != 2 || carrier.shape[0] != 0 || carrier.shape[1] < 0) {
    fail(KS_BAD_ARGUMENT, op.name, ": an input that carries ", symbol.name,
         " must have the shape [0, n]");
  }
  return carrier.shape[1];
}

}  // namespace

std::shared_ptr<const Op> read_node_op(std::string_view text) {
  static std::mutex mutex;
  static auto& known = *new std::map<Digest, std::weak_ptr<const Op>>;
  const Digest digest = Digest::of({reinterpret_cast<const uint8_t*>(text.data()), text.size()});
  const std::scoped_lock lock(mutex);
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const Op> op = known[digest].lock();
  if (!op) {
    op = Op::parse(decode_base64(text));
    require_separate_outputs(op->data());
    require_nothing_held(op->data());
    check_written_inputs(op->data());
    known[digest] = op;
  }
  return op;
}

size_t carriers_of(const Symbol& symbol) {
  if (!is_scalar(symbol)) return 0;
  return symbol.kind == SymbolKind::FloatScalar ? kFloatWordBits.size() : 1;
}

size_t node_input_count(const OpData& op) {
  size_t count = op.inputs.size();
  for (const Symbol& symbol : op.symbols) count += carriers_of(symbol);
  return count;
}

void NodeCall::begin(const OpData& op) {
  op_ = &op;
  inputs.resize(node_input_count(op));
  outputs.resize(op.outputs.size());
  shapes_.resize(inputs.size() + outputs.size());
}

Arguments NodeCall::arguments() {
  scalars_.clear();
  size_t next = op_->inputs.size();
  for (const Symbol& symbol : op_->symbols) {
    if (symbol.kind == SymbolKind::IntScalar) {
      scalars_.push_back({0, carried(*op_, symbol, inputs[next++]) + carrier_origin(symbol), 0});
    }
    if (symbol.kind != SymbolKind::FloatScalar) continue;
    uint64_t bits = 0;
    for (const int width : kFloatWordBits) {
      const int64_t word = carried(*op_, symbol, inputs[next++]);
      if (word >> width != 0) {
        fail(KS_BAD_ARGUMENT, op_->name, ": an input that carries ", width, " bits of ",
             symbol.name, " has the shape [0, ", word, "]");
      }
      bits = (bits << width) | static_cast<uint64_t>(word);
    }
    scalars_.push_back({1, 0, std::bit_cast<double>(bits)});
  }
  return {std::span(inputs).first(op_->inputs.size()), scalars_};
}

void NodeCall::move_to_output(const Context& context, size_t index, void* stream) {
  const Binding& binding = context.binding();
  const int32_t source = op_->outputs[index].input;
  DLTensor& input = inputs[source];
  const DLTensor& output = outputs[index];
  const size_t buffer = op_->inputs.size() + index;
  binding.check_output(buffer, output);
  const int64_t bytes = binding.extent(source);
  if (binding.extent(buffer) != bytes) {
    fail(KS_BAD_OP, op_->name, ": an in-place output must cover its whole input");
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

void NodeCall::run(Context& context, const Arguments& arguments, size_t needed, void* workspace,
                   size_t room, void* stream) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (op_->outputs[i].input >= 0) move_to_output(context, i, stream);
  }
  std::align(kAlignment, needed, workspace, room);
  context.run(arguments, outputs, workspace, room, stream);
}

}  // namespace kernship::core
