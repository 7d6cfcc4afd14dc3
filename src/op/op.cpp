#include "op/op.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <iomanip>

#include "op/error.hpp"
#include "op/limits.hpp"
#include "op/payload.hpp"
#include "op/product.hpp"

namespace kernship::core {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<char, 4> kMagic{'K', 'S', 'O', 'P'};

struct Header {
  std::array<char, 4> magic;
  uint32_t version;
  uint64_t length;
  Digest checksum;
};
static_assert(sizeof(Header) == kHeaderBytes);

void check_size(size_t bytes) {
  if (bytes > kMaxPayload) {
    fail(KS_BAD_OP, "the op claims ", bytes, " bytes, which is more than the limit of 1 GiB");
  }
}

uint32_t version_needed(const OpData& data) {
  const bool reads_device_arch = std::ranges::any_of(
      data.symbols, [](const Symbol& symbol) { return symbol.kind == SymbolKind::DeviceArch; });
  const bool holds_tensors = !data.held.empty() || !data.weights_file.empty();
  const bool has_new_steps = is_random(data) || has_products(data);
  return has_new_steps || views_outputs(data) || reads_device_arch || holds_tensors ? 2 : 1;
}

std::vector<uint8_t> pack(const OpData& data) {
  // The builder's offsets overflow at 2 GiB, which only binaries could reach.
  size_t code = 0;
  for (const Binary& b : data.binaries) code += b.cubin.size() + b.ptx.size() + b.source.size();
  check_size(code);
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(fb::Op::Pack(builder, &data));
  const std::span<const uint8_t> payload(builder.GetBufferPointer(), builder.GetSize());
  const Header header{kMagic, version_needed(data), payload.size(), Digest::of(payload)};
  std::vector<uint8_t> bytes(sizeof header + payload.size());
  std::memcpy(bytes.data(), &header, sizeof header);
  std::memcpy(bytes.data() + sizeof header, payload.data(), payload.size());
  return bytes;
}

Header checked_header(std::span<const uint8_t> bytes) {
  Header header{};
  if (bytes.size() < sizeof header) {
    fail(KS_BAD_OP, "not a whole kernship op: it has only ", bytes.size(), " bytes");
  }
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.magic != kMagic) fail(KS_BAD_OP, "not a kernship op: it does not start with KSOP");
  if (header.version < 1 || header.version > kFormatVersion) {
    fail(KS_BAD_OP, "the op has format version ", header.version, ", and kernship ",
         KERNSHIP_VERSION, " reads versions 1 to ", kFormatVersion,
         header.version > kFormatVersion ? "; upgrade kernship" : "");
  }
  check_size(header.length);
  return header;
}

std::span<const uint8_t> checked_payload(std::span<const uint8_t> bytes) {
  const Header header = checked_header(bytes);
  const auto payload = bytes.subspan(sizeof header);
  if (header.length != payload.size()) {
    const bool cut = header.length > payload.size();
    fail(KS_BAD_OP, "the op is ", cut ? "truncated" : "too long", ": its header promises ",
         header.length, " bytes and ", cut ? cat(payload.size()) : "more", " follow");
  }
  if (Digest::of(payload) != header.checksum) {
    fail(KS_BAD_OP, "the op is corrupted: its checksum does not match");
  }
  return payload;
}

}  // namespace

Digest Digest::of(std::span<const uint8_t> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

std::string Digest::hex() const {
  return cat(std::hex, std::setfill('0'), std::setw(16), high, std::setw(16), low);
}

std::shared_ptr<const Op> Op::parse(std::span<const uint8_t> bytes) {
  auto op = std::make_shared<Op>();
  op->data_ = unpack_payload(checked_payload(bytes));
  verify(op->data_);
  if (const uint32_t needed = version_needed(op->data_); checked_header(bytes).version < needed) {
    fail(KS_BAD_OP, "the op needs format version ", needed, ", and its header has an earlier one");
  }
  return op;
}

std::shared_ptr<const Op> Op::build(const OpData& data) { return parse(pack(data)); }

size_t Op::promised_size(std::span<const uint8_t> start) {
  return sizeof(Header) + checked_header(start).length;
}

std::vector<uint8_t> Op::serialize() const { return pack(data_); }

bool is_random(const OpData& op) {
  for (const Variant& variant : op.variants) {
    for (const Step& step : variant.steps) {
      for (const Alternative& launch : step.alternatives) {
        if (std::ranges::count(launch.params, ParamKind::RandomState, &Param::kind) > 0)
          return true;
      }
    }
  }
  return false;
}

bool views_outputs(const OpData& op) {
  return std::ranges::any_of(op.outputs, [&](const Output& output) {
    return output.input >= static_cast<int64_t>(op.inputs.size());
  });
}

void require_separate_outputs(const OpData& op) {
  if (views_outputs(op)) {
    fail(KS_UNSUPPORTED, op.name,
         " comes from kernship.jit and returns views of its own tensors, so it runs only in "
         "Python; make it with kernship.capture instead");
  }
}

void require_nothing_held(const OpData& op) {
  if (!op.held.empty()) {
    fail(KS_UNSUPPORTED, op.name, " has weights or state of its own, so it cannot be an ONNX node");
  }
}

int64_t held_bytes(const Held& held) {
  if (std::ranges::any_of(held.sizes, [](int64_t size) { return size < 0; })) return -1;
  if (std::ranges::count(held.sizes, 0) > 0) return 0;
  std::vector<std::pair<int64_t, int64_t>> by_stride;
  for (size_t dim = 0; dim < held.sizes.size(); ++dim) {
    if (held.sizes[dim] > 1) by_stride.emplace_back(held.strides[dim], held.sizes[dim]);
  }
  std::ranges::sort(by_stride);
  int64_t count = 1;
  for (const auto& [stride, size] : by_stride) {
    if (stride != count || __builtin_mul_overflow(count, size, &count)) return -1;
  }
  return __builtin_mul_overflow(count, held.dtype_bits / 8, &count) ? -1 : count;
}

std::string dtype_name(uint8_t code, uint8_t bits) {
  switch (code) {
    case kDLInt: return cat("int", +bits);
    case kDLUInt: return cat("uint", +bits);
    case kDLFloat: return cat("float", +bits);
    case kDLBfloat: return cat("bfloat", +bits);
    case kDLComplex: return cat("complex", +bits);
    case kDLBool: return "bool";
    case kDLFloat8_e4m3fn: return "float8_e4m3fn";
    case kDLFloat8_e4m3fnuz: return "float8_e4m3fnuz";
    case kDLFloat8_e5m2: return "float8_e5m2";
    case kDLFloat8_e5m2fnuz: return "float8_e5m2fnuz";
    case kDLFloat8_e8m0fnu: return "float8_e8m0fnu";
    case kDLFloat4_e2m1fn: return bits == 8 ? "float4_e2m1fn_x2" : "float4_e2m1fn";
    default: return cat("dtype(code ", +code, ", ", +bits, " bits)");
  }
}

}  // namespace kernship::core
