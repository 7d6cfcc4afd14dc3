#include "op/op.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <array>
#include <bit>
#include <cstring>
#include <iomanip>

#include "op/error.hpp"

namespace kernship::core {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<char, 4> kMagic{'K', 'S', 'O', 'P'};
constexpr size_t kMaxPayload = size_t{1} << 30;

struct Header {
  std::array<char, 4> magic;
  uint32_t version;
  uint64_t length;
  Digest checksum;
};
static_assert(sizeof(Header) == 32);

std::vector<uint8_t> pack(const OpData& data) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(fb::Op::Pack(builder, &data));
  const std::span<const uint8_t> payload(builder.GetBufferPointer(), builder.GetSize());
  const Header header{kMagic, kFormatVersion, payload.size(), Digest::of(payload)};
  std::vector<uint8_t> bytes(sizeof header + payload.size());
  std::memcpy(bytes.data(), &header, sizeof header);
  std::memcpy(bytes.data() + sizeof header, payload.data(), payload.size());
  return bytes;
}

std::span<const uint8_t> checked_payload(std::span<const uint8_t> bytes) {
  Header header{};
  if (bytes.size() < sizeof header) {
    fail(KS_BAD_OP, "not a whole kernship op: it has only ", bytes.size(), " bytes");
  }
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.magic != kMagic) fail(KS_BAD_OP, "not a kernship op: it does not start with KSOP");
  if (header.version != kFormatVersion) {
    fail(KS_BAD_OP, "the op has format version ", header.version, ", and kernship ",
         KERNSHIP_VERSION, " reads version ", kFormatVersion,
         header.version > kFormatVersion ? "; upgrade kernship" : "");
  }
  const auto payload = bytes.subspan(sizeof header);
  if (header.length != payload.size()) {
    fail(KS_BAD_OP, "the op is ", header.length > payload.size() ? "truncated" : "too long",
         ": its header promises ", header.length, " bytes and ", payload.size(), " follow");
  }
  if (payload.size() > kMaxPayload) fail(KS_BAD_OP, "the op is larger than the limit of 1 GiB");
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
  const auto payload = checked_payload(bytes);
  // FlatBuffers reads fields in place, and the caller's bytes need not be aligned.
  const std::vector<uint8_t> aligned(payload.begin(), payload.end());
  flatbuffers::Verifier verifier(aligned.data(), aligned.size());
  if (!fb::VerifyOpBuffer(verifier)) fail(KS_BAD_OP, "the op is malformed");
  auto op = std::make_shared<Op>();
  fb::GetOp(aligned.data())->UnPackTo(&op->data_);
  verify(op->data_);
  return op;
}

std::shared_ptr<const Op> Op::build(const OpData& data) { return parse(pack(data)); }

std::vector<uint8_t> Op::serialize() const { return pack(data_); }

std::string dtype_name(uint8_t code, uint8_t bits) {
  switch (code) {
    case kDLInt: return cat("int", +bits);
    case kDLUInt: return cat("uint", +bits);
    case kDLFloat: return cat("float", +bits);
    case kDLBfloat: return cat("bfloat", +bits);
    case kDLBool: return "bool";
    case kDLFloat8_e4m3fn: return "float8_e4m3fn";
    case kDLFloat8_e5m2: return "float8_e5m2";
    default: return cat("dtype(code ", +code, ", ", +bits, " bits)");
  }
}

}  // namespace kernship::core
