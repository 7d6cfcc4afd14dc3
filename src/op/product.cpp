#include "op/product.hpp"

#include <algorithm>
#include <span>

namespace kernship::core {
namespace {

using enum MatrixType;

bool is_half(MatrixType type) { return type == Float16 || type == BFloat16; }

bool multiplies_into(MatrixType a, MatrixType b, MatrixType out) {
  if (is_byte_float(a)) {
    return is_byte_float(b) && (a == E4M3 || b == E4M3) && (is_half(out) || out == Float32);
  }
  if (a != b) return false;
  if (is_half(a)) return out == a || out == Float32;
  return a == Int8 ? out == Int32 : (a == Float32 || a == Float64) && out == a;
}

// Whether a product of `a` into `out` can have this further matrix.
bool takes(const Matrix& matrix, MatrixType a, MatrixType out) {
  const MatrixType type = type_of(matrix);
  switch (matrix.role) {
    case MatrixRole::Addend: return type == out && a != Int8;
    case MatrixRole::Bias: return type == out && (is_byte_float(a) ? is_half(out) : a == out);
    case MatrixRole::ScaleA:
    case MatrixRole::ScaleB: return type == Float32 && is_byte_float(a);
    default: return false;
  }
}

}  // namespace

MatrixType type_of(const Matrix& matrix) {
  const int bits = matrix.dtype_bits;
  switch (matrix.dtype_code) {
    case kDLInt: return bits == 8 ? Int8 : bits == 32 ? Int32 : Unknown;
    case kDLFloat:
      return bits == 16 ? Float16 : bits == 32 ? Float32 : bits == 64 ? Float64 : Unknown;
    case kDLBfloat: return bits == 16 ? BFloat16 : Unknown;
    case kDLFloat8_e4m3fn: return bits == 8 ? E4M3 : Unknown;
    case kDLFloat8_e5m2: return bits == 8 ? E5M2 : Unknown;
    default: return Unknown;
  }
}

std::string_view flaw_of(const ProductData& product) {
  const std::span<const Matrix> all = product.matrices;
  if (all.size() < 3 || all[2].role != MatrixRole::Out ||
      std::ranges::adjacent_find(all, std::greater_equal(), &Matrix::role) != all.end()) {
    return "does not list A, B, Out and its other matrices once each and in order";
  }
  const MatrixType a = type_of(all[0]);
  const MatrixType out = type_of(all[2]);
  if (!multiplies_into(a, type_of(all[1]), out)) return "has dtypes that cannot be multiplied";
  if (!std::ranges::all_of(all.subspan(3), [&](const Matrix& m) { return takes(m, a, out); })) {
    return "has an addend, a bias or a scale that does not suit its dtypes";
  }
  if (std::ranges::any_of(all.subspan(2), &Matrix::by_columns)) {
    return "stores a matrix other than A and B by columns";
  }
  if (all[0].dtype_bits == 8 && (all[0].by_columns || !all[1].by_columns)) {
    return "of 8-bit numbers does not store A by rows and B by columns";
  }
  if (a == Int8 && product.alpha != 1) return "of integers has a factor";
  return {};
}

bool has_products(const OpData& op) {
  return std::ranges::any_of(op.variants, [](const Variant& variant) {
    return std::ranges::count(variant.steps, StepKind::Product, &Step::kind) > 0;
  });
}

}  // namespace kernship::core
