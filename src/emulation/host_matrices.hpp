// Matrix products on the CPU, in cuBLASLt's terms: every matrix is stored by columns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "op/product.hpp"

namespace kernship::core {

struct HostMatrix {
  MatrixType type = MatrixType::Unknown;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;
  int32_t batches = 1;
  int64_t batch_stride = 0;
  bool transposed = false;  // the product uses its transpose
  std::byte* data = nullptr;

  [[nodiscard]] int64_t used_rows() const { return transposed ? columns : rows; }
  [[nodiscard]] int64_t used_columns() const { return transposed ? rows : columns; }
};

// d = alpha * scale_a * scale_b * a b + beta * c + bias
struct HostProduct {
  HostMatrix a;
  HostMatrix b;
  HostMatrix c;
  HostMatrix d;
  double alpha = 1;
  double beta = 0;
  const std::byte* bias = nullptr;  // an element of d's type for each of its rows
  const std::byte* scale_a = nullptr;
  const std::byte* scale_b = nullptr;
  bool tf32 = false;
};

int64_t bytes_of_one(MatrixType type);

// The number of this type at an address.
double read_number(MatrixType type, const void* at);

void compute(const HostProduct& product);

}  // namespace kernship::core
