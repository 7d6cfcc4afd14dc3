// Tells at little cost that PyTorch's tensors have the addresses and layouts that they had before.
#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "hosts/python/framework.hpp"

namespace kernship::core {

// A tensor's fingerprint is a copy of its C++ object, and of the start of its storage's. Of their
// layouts it needs only what `internals.tensor_object_bytes` has checked: each begins with a table
// of methods and a count of references, and then has its pointer, to the storage or to the data.
class Fingerprints {
 public:
  Fingerprints(const Framework& framework, std::vector<std::byte>& kept)
      : framework_(framework),
        kept_(kept),
        tensor_bytes_(framework.unwrapped.tensor_object_bytes - kHeaderBytes) {}

  [[nodiscard]] bool match(std::span<PyObject* const> tensors) const {
    if (kept_.empty() || kept_.size() != tensors.size() * (tensor_bytes_ + kStorageBytes)) {
      return false;
    }
    const std::byte* kept = kept_.data();
    for (PyObject* tensor : tensors) {
      if (!framework_.knows(tensor)) return false;
      const std::byte* body = body_of(Unwrapped::handle_of(tensor));
      if (std::memcmp(kept, body, tensor_bytes_) != 0) return false;
      kept += tensor_bytes_;
      if (std::memcmp(kept, body_of(body), kStorageBytes) != 0) return false;
      kept += kStorageBytes;
    }
    return true;
  }

  void forget() { kept_.clear(); }

  // `read` is what the framework has just made of the tensors.
  void take(std::span<PyObject* const> tensors, std::span<const DLTensor> read) {
    forget();
    if (framework_.unwrapped.tensor_object_bytes == 0) return;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const std::byte* body = body_of(Unwrapped::handle_of(tensors[i]));
      // The sizes and strides of many dimensions lie elsewhere.
      const auto is_inside = [&](const int64_t* list) {
        const auto end = std::bit_cast<uintptr_t>(list + read[i].ndim);
        return end - std::bit_cast<uintptr_t>(body) <= tensor_bytes_;
      };
      if (!is_inside(read[i].shape) || !is_inside(read[i].strides)) return forget();
      kept_.insert(kept_.end(), body, body + tensor_bytes_);
      kept_.insert(kept_.end(), body_of(body), body_of(body) + kStorageBytes);
    }
  }

 private:
  static constexpr size_t kHeaderBytes = 16;
  // The address, its owner, the owner's deleter, the device and the size.
  static constexpr size_t kStorageBytes = 40;

  // What follows the header of the object that the pointer at `place` points to.
  static const std::byte* body_of(const void* place) {
    return *static_cast<const std::byte* const*>(place) + kHeaderBytes;
  }

  const Framework& framework_;
  std::vector<std::byte>& kept_;
  size_t tensor_bytes_;
};

}  // namespace kernship::core
