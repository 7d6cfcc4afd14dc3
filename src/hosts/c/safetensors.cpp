#include "hosts/c/safetensors.hpp"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "op/error.hpp"
#include "op/text.hpp"

namespace kernship::core {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

template <typename... Parts>
[[noreturn]] void damaged(const Parts&... parts) {
  fail(KS_BAD_OP, "the file is damaged: ", parts...);
}

// The first `count` bytes from `begin` on, which the header says are there.
std::span<const uint8_t> promised(std::span<const uint8_t> bytes, uint64_t begin, uint64_t count) {
  if (begin > bytes.size() || count > bytes.size() - begin) {
    fail(KS_BAD_OP, "the file is truncated: its header promises more bytes than follow");
  }
  return bytes.subspan(begin, count);
}

bool has_numbers(const Json& entry, const char* field) {
  return entry.contains(field) && entry[field].is_array() &&
         std::ranges::all_of(entry[field], &Json::is_number_unsigned);
}

StoredTensor read_entry(const std::string& key, const Json& entry, std::span<const uint8_t> data) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string() || !has_numbers(entry, "shape") ||
      !has_numbers(entry, "data_offsets")) {
    damaged("its header lacks the dtype, shape or offsets of ", printable(key, ""));
  }
  const auto offsets = entry["data_offsets"].get<std::vector<uint64_t>>();
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    damaged("the offsets of ", printable(key, ""), " are not a range");
  }
  return {entry["dtype"].get<std::string>(), entry["shape"].get<std::vector<uint64_t>>(),
          promised(data, offsets[0], offsets[1] - offsets[0])};
}

}  // namespace

std::map<std::string, StoredTensor> read_safetensors(std::span<const uint8_t> file) {
  uint64_t length = 0;
  if (file.size() < sizeof length) {
    fail(KS_BAD_OP, "the file is truncated: it has only ", file.size(), " bytes");
  }
  std::memcpy(&length, file.data(), sizeof length);
  if (length > kMaxHeaderBytes) damaged("it does not start as a safetensors file does");
  const std::span<const uint8_t> text = promised(file, sizeof length, length);
  const std::span<const uint8_t> data = file.subspan(sizeof length + length);
  const Json header = Json::parse(text.begin(), text.end(), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) damaged("its header is not a JSON object");
  std::map<std::string, StoredTensor> tensors;
  for (const auto& [key, entry] : header.items()) {
    if (key != "__metadata__") tensors.emplace(key, read_entry(key, entry, data));
  }
  return tensors;
}

}  // namespace kernship::core
