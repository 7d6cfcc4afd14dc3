// A step that is a matrix product, from its expressions to its calls of cuBLASLt.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "op/binding.hpp"
#include "runtime/product_algorithms.hpp"

namespace kernship::core {

// Spans of sizes and addresses have an entry for every buffer of the op, by its number.
class Product {
 public:
  // The library takes fewer than 2^16 batches in one call. A power of two keeps each call's
  // matrices as aligned as the first's.
  static constexpr int64_t kMostBatches = 32768;

  // Both arguments must outlive this.
  Product(const Step& step, Products& products);

  // Follows the binding's sizes, and refuses a matrix that does not lie within its buffer.
  void resolve(const Binding& binding, std::span<const int64_t> buffer_bytes);

  // Whether the result has no elements, in which case the rest does nothing.
  [[nodiscard]] bool empty() const { return batches_ == 0; }

  // All that it reads or writes, its scratch memory included.
  [[nodiscard]] std::span<const uint32_t> buffers() const { return buffers_; }

  // Finds the algorithm for these addresses' alignments, or refuses. Launches nothing.
  void prepare(std::span<const CUdeviceptr> addresses);

  // For the addresses that were last prepared. The stream may be capturing.
  void enqueue(std::span<const CUdeviceptr> addresses, CUstream stream) const;

 private:
  void resolve_matrix(const Matrix& matrix, int64_t rows, int64_t columns, int64_t room);
  [[nodiscard]] ByRole<CUdeviceptr> starts(std::span<const CUdeviceptr> addresses,
                                           int64_t batch) const;
  [[nodiscard]] std::shared_ptr<const ProductAlgorithm> algorithm(
      int64_t batches, const ByRole<CUdeviceptr>& addresses) const;

  const Step* step_;
  const ProductData* data_;
  Products* products_;
  const Binding* binding_ = nullptr;  // from `resolve`, for its messages
  std::vector<uint32_t> buffers_;
  int64_t batches_ = 0;
  ProductProblem problem_;
  ByRole<int64_t> offsets_;
  // For the calls with `kMostBatches`, and for the last call. Null until prepared.
  std::shared_ptr<const ProductAlgorithm> full_;
  std::shared_ptr<const ProductAlgorithm> last_;
};

}  // namespace kernship::core
