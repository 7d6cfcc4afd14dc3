// cuBLASLt's descriptors and chosen algorithm for each matrix product that a plan has met.
#pragma once

#include <array>
#include <map>
#include <memory>

#include "op/product.hpp"
#include "runtime/cublas_lt.hpp"

namespace kernship::core {

// One value for each matrix of a product.
template <typename T>
struct ByRole {
  T& operator[](MatrixRole role) { return items[static_cast<size_t>(role)]; }
  const T& operator[](MatrixRole role) const { return items[static_cast<size_t>(role)]; }
  auto operator<=>(const ByRole&) const = default;

  std::array<T, static_cast<size_t>(MatrixRole::MAX) + 1> items{};
};

// A matrix as it lies in memory: `lines` rows or columns, of `length` contiguous elements each.
struct StoredMatrix {
  MatrixType type = MatrixType::Unknown;  // if the product has no such matrix
  bool by_columns = false;
  uint32_t alignment = 0;  // in bytes
  int64_t length = 0;
  int64_t lines = 0;
  int64_t leading = 0;
  int64_t batch_stride = 0;

  [[nodiscard]] bool exists() const { return type != MatrixType::Unknown; }
  auto operator<=>(const StoredMatrix&) const = default;
};

// All that the choice of an algorithm depends on.
struct ProductProblem {
  ByRole<StoredMatrix> matrices;
  int32_t batches = 1;
  bool fast = false;
  int64_t scratch_bytes = 0;

  auto operator<=>(const ProductProblem&) const = default;
};

// One problem, described to the library. Calls must not overlap.
class ProductAlgorithm {
 public:
  // The library learns the alignment of a bias or a scale from `addresses`.
  ProductAlgorithm(const CublasLt& library, const ProductProblem& problem,
                   const ByRole<CUdeviceptr>& addresses);

  // False if the library has no kernel for the problem.
  [[nodiscard]] bool found() const { return found_; }

  [[nodiscard]] lt::Status enqueue(const ByRole<CUdeviceptr>& addresses, double alpha, double beta,
                                   CUdeviceptr scratch, CUstream stream) const;

 private:
  template <typename T>
  using Owned = std::unique_ptr<T, lt::Status (*)(T*)>;

  [[nodiscard]] Owned<lt::Operation> describe_operation() const;
  [[nodiscard]] Owned<lt::Layout> describe(MatrixRole role) const;
  [[nodiscard]] Owned<lt::Preference> describe_preference() const;
  void point_at(const ByRole<CUdeviceptr>& addresses) const;

  const CublasLt& library_;
  ProductProblem problem_;
  MatrixRole added_;  // the library's C: the addend, or else the result with a factor of 0
  Owned<lt::Operation> operation_;
  std::array<Owned<lt::Layout>, 4> layouts_;  // of the library's A, B, C and D
  lt::Algorithm algorithm_{};
  bool found_ = false;
};

// A bounded cache, through which equal layers ask the library for an algorithm only once.
class Products {
 public:
  static constexpr size_t kMostAlgorithms = 4096;

  // Throws KS_UNSUPPORTED if this machine has no cuBLASLt. `device` must outlive this.
  explicit Products(const Device& device) : device_(device), library_(device) {}
  Products(const Products&) = delete;
  Products& operator=(const Products&) = delete;

  [[nodiscard]] std::shared_ptr<const ProductAlgorithm> algorithm(
      const ProductProblem& problem, const ByRole<CUdeviceptr>& addresses);

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] const CublasLt& library() const { return library_; }

 private:
  const Device& device_;
  CublasLt library_;
  std::map<ProductProblem, std::shared_ptr<const ProductAlgorithm>> algorithms_;
};

}  // namespace kernship::core
