#include "runtime/product.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "op/listing.hpp"

namespace kernship::core {
namespace {

using enum MatrixRole;

int64_t element_bytes(const Matrix& matrix) { return matrix.dtype_bits / 8; }

// From the first element of the first batch to the end of the last, or nothing on overflow.
std::optional<int64_t> extent(const StoredMatrix& matrix, int64_t batches, int64_t element) {
  int64_t lines = 0;
  int64_t total = 0;
  const bool overflows = __builtin_mul_overflow(matrix.lines - 1, matrix.leading, &lines) ||
                         __builtin_mul_overflow(batches - 1, matrix.batch_stride, &total) ||
                         __builtin_add_overflow(total, lines, &total) ||
                         __builtin_add_overflow(total, matrix.length, &total) ||
                         __builtin_mul_overflow(total, element, &total);
  return overflows ? std::nullopt : std::optional(total);
}

// Alignments between 16 and 256 bytes count as 16, so that few of them need an algorithm.
uint32_t alignment_of(uint64_t address) {
  const uint64_t lowest_bit = address & -address;
  return address % kAlignment == 0 ? kAlignment : std::min<uint64_t>(lowest_bit, 16);
}

}  // namespace

Product::Product(const Step& step, Products& products)
    : step_(&step), data_(&step.product.front()), products_(&products) {
  for (const Matrix& matrix : data_->matrices) buffers_.push_back(matrix.start.buffer());
  if (data_->scratch >= 0) buffers_.push_back(data_->scratch);
  problem_.fast = data_->fast;
}

void Product::resolve(const Binding& binding, std::span<const int64_t> buffer_bytes) {
  binding_ = &binding;
  last_.reset();
  const int64_t rows = binding.integer(data_->rows);
  const int64_t columns = binding.integer(data_->columns);
  const int64_t depth = binding.integer(data_->depth);
  batches_ = rows == 0 || columns == 0 ? 0 : binding.integer(data_->batches);
  if (empty()) return;
  if (std::min({batches_, rows, columns, depth}) < 1) {
    binding.refuse(step_name(*step_), " has a negative size or a depth of 0");
  }
  for (const Matrix& matrix : data_->matrices) {
    const int64_t room = buffer_bytes[matrix.start.buffer()];
    switch (matrix.role) {
      case A: resolve_matrix(matrix, rows, depth, room); break;
      case B: resolve_matrix(matrix, depth, columns, room); break;
      case Out:
      case Addend: resolve_matrix(matrix, rows, columns, room); break;
      case Bias: resolve_matrix(matrix, 1, columns, room); break;
      case ScaleA:
      case ScaleB: resolve_matrix(matrix, 1, 1, room); break;
    }
  }
  problem_.scratch_bytes = data_->scratch < 0 ? 0 : buffer_bytes[data_->scratch];
}

void Product::resolve_matrix(const Matrix& matrix, int64_t rows, int64_t columns, int64_t room) {
  StoredMatrix& stored = problem_.matrices[matrix.role];
  stored.type = type_of(matrix);
  stored.by_columns = matrix.by_columns;
  stored.length = matrix.by_columns ? rows : columns;
  stored.lines = matrix.by_columns ? columns : rows;
  // A dimension of size 1 may have any stride, but the library checks that one too.
  stored.leading = stored.lines == 1 ? stored.length : binding_->integer(matrix.leading);
  const bool batched = batches_ > 1 && matrix.role < Bias;
  stored.batch_stride = batched ? binding_->integer(matrix.batch_stride) : 0;
  const int64_t offset = offsets_[matrix.role] = binding_->integer(matrix.start.offset());
  const int64_t element = element_bytes(matrix);
  if (stored.leading < stored.length) {
    binding_->refuse(step_name(*step_), " has a matrix whose rows or columns overlap");
  }
  const std::optional<int64_t> bytes = extent(stored, batches_, element);
  if (offset < 0 || stored.batch_stride < 0 || !bytes || offset > room - *bytes) {
    binding_->refuse(step_name(*step_), " does not fit in ",
                     buffer_name(binding_->op(), matrix.start.buffer()));
  }
  if (matrix.role == Out && batched && stored.batch_stride < extent(stored, 1, 1)) {
    binding_->refuse(step_name(*step_), " has results that overlap");
  }
}

ByRole<CUdeviceptr> Product::starts(std::span<const CUdeviceptr> addresses, int64_t batch) const {
  ByRole<CUdeviceptr> found;
  for (const Matrix& matrix : data_->matrices) {
    const int64_t skipped = batch * problem_.matrices[matrix.role].batch_stride;
    found[matrix.role] =
        addresses[matrix.start.buffer()] + offsets_[matrix.role] + skipped * element_bytes(matrix);
  }
  return found;
}

void Product::prepare(std::span<const CUdeviceptr> addresses) {
  if (empty()) return;
  const ByRole<CUdeviceptr> first = starts(addresses, 0);
  for (const Matrix& matrix : data_->matrices) {
    StoredMatrix& stored = problem_.matrices[matrix.role];
    const uint32_t alignment =
        alignment_of(first[matrix.role] | (stored.batch_stride * element_bytes(matrix)));
    if (std::exchange(stored.alignment, alignment) != alignment) last_.reset();
    if (alignment < element_bytes(matrix)) {
      binding_->refuse(step_name(*step_), " cannot use ",
                       buffer_name(binding_->op(), matrix.start.buffer()),
                       ", whose address is not a multiple of the size of its elements");
    }
  }
  if (last_) return;
  if (batches_ > kMostBatches) full_ = algorithm(kMostBatches, first);
  last_ = algorithm((batches_ - 1) % kMostBatches + 1, first);
}

std::shared_ptr<const ProductAlgorithm> Product::algorithm(
    int64_t batches, const ByRole<CUdeviceptr>& addresses) const {
  ProductProblem problem = problem_;
  problem.batches = static_cast<int32_t>(batches);
  std::shared_ptr<const ProductAlgorithm> algorithm = products_->algorithm(problem, addresses);
  if (!algorithm->found()) {
    const Matrix& a = data_->matrices.front();
    binding_->refuse(
        step_name(*step_), " is a product of ", dtype_name(a.dtype_code, a.dtype_bits),
        " for which cuBLASLt has no kernel on ", products_->device().name,
        a.dtype_bits == 8 ? "; its matrices should start at multiples of 16 bytes" : "");
  }
  return algorithm;
}

void Product::enqueue(std::span<const CUdeviceptr> addresses, CUstream stream) const {
  const CUdeviceptr scratch = problem_.scratch_bytes == 0 ? 0 : addresses[data_->scratch];
  // The library loads each kernel when it is first launched.
  const RelaxedCapture relaxed(*products_->device().driver);
  for (int64_t left = batches_; left > 0; left -= kMostBatches) {
    const lt::Status status = (left > kMostBatches ? full_ : last_)
                                  ->enqueue(starts(addresses, batches_ - left), data_->alpha,
                                            data_->beta, scratch, stream);
    if (status != lt::kSuccess) products_->library().raise(status, "running " + step_name(*step_));
  }
}

}  // namespace kernship::core
