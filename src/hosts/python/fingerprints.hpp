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
    // The objects are scattered, so most of the time goes to cache misses. Short loops overlap
    // them.
    for (PyObject* tensor : tensors) {
      if (!framework_.knows(tensor)) return false;
      const std::byte* body = object_of(tensor);
      for (size_t at = 0; at < tensor_bytes_; at += kLineBytes) __builtin_prefetch(body + at, 0, 2);
    }
    for (PyObject* tensor : tensors) {
      const std::byte* body = object_of(tensor);
      __builtin_prefetch(body_of(body), 0, 2);
      if (std::memcmp(kept, body, tensor_bytes_) != 0) return false;
      kept += tensor_bytes_;
    }
    for (PyObject* tensor : tensors) {
      if (std::memcmp(kept, storage_of(tensor), kStorageBytes) != 0) return false;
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
      const std::byte* body = object_of(tensors[i]);
      // The sizes and strides of many dimensions lie elsewhere.
      const auto is_inside = [&](const int64_t* list) {
        const auto end = std::bit_cast<uintptr_t>(list + read[i].ndim);
        return end - std::bit_cast<uintptr_t>(body) <= tensor_bytes_;
      };
      if (!is_inside(read[i].shape) || !is_inside(read[i].strides)) return forget();
      kept_.insert(kept_.end(), body, body + tensor_bytes_);
    }
    for (PyObject* tensor : tensors) {
      kept_.insert(kept_.end(), storage_of(tensor), storage_of(tensor) + kStorageBytes);
    }
  }

 private:
  static constexpr size_t kHeaderBytes = 16;
  static constexpr size_t kLineBytes = 64;
  // The address, its owner, the owner's deleter, the device and the size.
  static constexpr size_t kStorageBytes = 40;

  // What follows the header of the object that the pointer at `place` points to.
  static const std::byte* body_of(const void* place) {
    return *static_cast<const std::byte* const*>(place) + kHeaderBytes;
  }
  static const std::byte* object_of(PyObject* tensor) {
    return body_of(static_cast<const void*>(Unwrapped::handle_of(tensor)));
  }
  static const std::byte* storage_of(PyObject* tensor) { return body_of(object_of(tensor)); }

  const Framework& framework_;
  std::vector<std::byte>& kept_;
  size_t tensor_bytes_;
};

}  // namespace kernship::core
