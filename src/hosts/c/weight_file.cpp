#include "hosts/c/weight_file.hpp"

#include <functional>
#include <map>

#include "hosts/c/safetensors.hpp"
#include "op/error.hpp"
#include "op/file.hpp"
#include "op/text.hpp"

namespace kernship::core {
namespace {

// The name that safetensors has for the tensor's dtype. Complex numbers are stored as real pairs.
std::string stored_dtype(const Held& held) {
  const int bits = held.dtype_bits;
  switch (held.dtype_code) {
    case kDLInt: return cat("I", bits);
    case kDLUInt: return cat("U", bits);
    case kDLFloat: return cat("F", bits);
    case kDLBfloat: return cat("BF", bits);
    case kDLComplex: return cat("F", bits / 2);
    case kDLBool: return "BOOL";
    case kDLFloat8_e4m3fn: return "F8_E4M3";
    case kDLFloat8_e4m3fnuz: return "F8_E4M3FNUZ";
    case kDLFloat8_e5m2: return "F8_E5M2";
    case kDLFloat8_e5m2fnuz: return "F8_E5M2FNUZ";
    case kDLFloat8_e8m0fnu: return "F8_E8M0";
    case kDLFloat4_e2m1fn: return "F4";
    default: return dtype_name(held.dtype_code, held.dtype_bits);
  }
}

// The sizes other than 1, in memory order.
std::vector<uint64_t> stored_shape(const Held& held) {
  std::multimap<int64_t, uint64_t, std::greater<>> by_stride;
  for (size_t dim = 0; dim < held.sizes.size(); ++dim) {
    if (held.sizes[dim] != 1) by_stride.emplace(held.strides[dim], held.sizes[dim]);
  }
  std::vector<uint64_t> shape;
  for (const auto& [stride, size] : by_stride) shape.push_back(size);
  if (held.dtype_code == kDLComplex) shape.push_back(2);
  return shape;
}

std::string describe(const std::string& dtype, const std::vector<uint64_t>& shape, size_t bytes) {
  return cat(printable(dtype, ""), " [", join(shape, ", ", std::identity(), 200), "] in ", bytes,
             " bytes");
}

std::span<const uint8_t> find_values(const Held& held,
                                     const std::map<std::string, StoredTensor>& tensors) {
  const auto found = tensors.find(held.name);
  if (found == tensors.end()) fail(KS_BAD_OP, "the file has no tensor named ", held.name);
  const StoredTensor& stored = found->second;
  const auto bytes = static_cast<size_t>(held_bytes(held));
  // Neither a size of 1 nor an empty tensor has an order in memory. The file counts 4-bit floats
  // singly, and the op in pairs.
  std::vector<uint64_t> shape = stored.shape;
  if (stored.dtype == "F4" && !shape.empty()) shape.back() /= 2;
  std::erase(shape, 1);
  if (stored.dtype != stored_dtype(held) || stored.bytes.size() != bytes ||
      (bytes != 0 && shape != stored_shape(held))) {
    fail(KS_BAD_OP, held.name, " should be ",
         describe(stored_dtype(held), stored_shape(held), bytes), ", and the file has ",
         describe(stored.dtype, stored.shape, stored.bytes.size()));
  }
  return stored.bytes;
}

}  // namespace

WeightFile::WeightFile(const OpData& op, const std::string& path)
    : path_(path), checksum_(op.weights_checksum), file_(path) {
  try {
    const std::map<std::string, StoredTensor> tensors = read_safetensors(file_.bytes());
    for (const Held& held : op.held) values_.push_back(find_values(held, tensors));
    if (!has_checksum()) {
      fail(KS_BAD_OP,
           "the file is corrupted or was edited: its checksum does not match; copy the "
           "file again, or export again");
    }
  } catch (const Failure& failure) {
    fail(failure.status(), path, ": ", failure.what());
  }
  file_.release_pages();
}

bool WeightFile::has_checksum() const {
  return !file_.shrank() && file_checksum(file_.bytes()) == checksum_;
}

void WeightFile::refuse_overwritten() const {
  fail(KS_IO_ERROR, path_, " was overwritten after the export was opened; open it again");
}

}  // namespace kernship::core
