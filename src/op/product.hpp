// Which matrix products an op may describe.
#pragma once

#include <cstdint>
#include <string_view>

#include "op/op.hpp"

namespace kernship::core {

using fb::MatrixRole;
using Matrix = fb::MatrixT;
using ProductData = fb::ProductT;

inline constexpr const char* kCublasLt = "cuBLASLt";

// The dtypes that a matrix can have, numbered as CUDA's cudaDataType.
enum class MatrixType : int8_t {
  Unknown = -1,
  Float32 = 0,
  Float64 = 1,
  Float16 = 2,
  Int8 = 3,
  Int32 = 10,
  BFloat16 = 14,
  E4M3 = 28,
  E5M2 = 29
};

MatrixType type_of(const Matrix& matrix);

inline bool is_byte_float(MatrixType type) {
  return type == MatrixType::E4M3 || type == MatrixType::E5M2;
}

// What is wrong with a product's roles, dtypes or layouts, to follow the words "a product". Empty
// if nothing is. Its expressions and buffers are left to `verify`.
std::string_view flaw_of(const ProductData& product);

// Whether any step is a product, so that the op needs cuBLASLt.
bool has_products(const OpData& op);

}  // namespace kernship::core
