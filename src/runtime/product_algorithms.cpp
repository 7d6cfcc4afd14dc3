// cuBLASLt stores matrices by columns, so it sees each of ours that is stored by rows as its
// transpose. It is therefore asked for Out^T = B^T A^T: its A is our B, and its B is our A.
#include "runtime/product_algorithms.hpp"

#include <bit>

namespace kernship::core {
namespace {

using enum MatrixRole;

template <typename Described, typename Value>
void set(const CublasLt& library, lt::Status (*setter)(Described*, int32_t, const void*, size_t),
         Described* described, int32_t attribute, Value value) {
  library.check(setter(described, attribute, &value, sizeof value), "describing a product");
}

// The type of sums, and of alpha and beta.
MatrixType sum_type(const ProductProblem& problem) {
  const MatrixType out = problem.matrices[Out].type;
  return out == MatrixType::Float64 || out == MatrixType::Int32 ? out : MatrixType::Float32;
}

int32_t compute_type(const ProductProblem& problem) {
  switch (problem.matrices[A].type) {
    case MatrixType::Float64: return lt::kCompute64F;
    case MatrixType::Int8: return lt::kCompute32I;
    case MatrixType::Float32: return problem.fast ? lt::kComputeTf32 : lt::kCompute32F;
    default: return lt::kCompute32F;
  }
}

// A number of this type, in the low bytes.
uint64_t factor(double value, MatrixType type) {
  switch (type) {
    case MatrixType::Float64: return std::bit_cast<uint64_t>(value);
    case MatrixType::Int32: return static_cast<uint32_t>(value);
    default: return std::bit_cast<uint32_t>(static_cast<float>(value));
  }
}

}  // namespace

ProductAlgorithm::ProductAlgorithm(const CublasLt& library, const ProductProblem& problem,
                                   const ByRole<CUdeviceptr>& addresses)
    : library_(library),
      problem_(problem),
      added_(problem.matrices[Addend].exists() ? Addend : Out),
      operation_(describe_operation()),
      layouts_{describe(B), describe(A), describe(added_), describe(Out)} {
  point_at(addresses);
  lt::Suggestion best{};
  int count = 0;
  const auto& [a, b, c, d] = layouts_;
  const lt::Status status =
      library.functions.suggest(library.handle, operation_.get(), a.get(), b.get(), c.get(),
                                d.get(), describe_preference().get(), 1, &best, &count);
  if (status == lt::kNotSupported) return;
  library.check(status, "choosing an algorithm for a product");
  algorithm_ = best.algorithm;
  found_ = count > 0 && best.state == lt::kSuccess;
}

ProductAlgorithm::Owned<lt::Operation> ProductAlgorithm::describe_operation() const {
  const lt::Functions& functions = library_.functions;
  const ByRole<StoredMatrix>& matrices = problem_.matrices;
  lt::Operation* operation = nullptr;
  library_.check(functions.create_operation(&operation, compute_type(problem_),
                                            static_cast<int32_t>(sum_type(problem_))),
                 "describing a product");
  Owned<lt::Operation> owned(operation, functions.destroy_operation);
  const auto put = [&](int32_t attribute, auto value) {
    set(library_, functions.set_operation, operation, attribute, value);
  };
  put(lt::kTransposeA, int32_t{matrices[B].by_columns});
  put(lt::kTransposeB, int32_t{matrices[A].by_columns});
  if (matrices[Bias].exists()) put(lt::kEpilogue, lt::kEpilogueBias);
  if (problem_.fast && is_byte_float(matrices[A].type)) put(lt::kFastAccumulate, int8_t{1});
  return owned;
}

ProductAlgorithm::Owned<lt::Layout> ProductAlgorithm::describe(MatrixRole role) const {
  const lt::Functions& functions = library_.functions;
  const StoredMatrix& matrix = problem_.matrices[role];
  lt::Layout* layout = nullptr;
  library_.check(functions.create_layout(&layout, static_cast<int32_t>(matrix.type), matrix.length,
                                         matrix.lines, matrix.leading),
                 "describing a matrix");
  Owned<lt::Layout> owned(layout, functions.destroy_layout);
  if (problem_.batches > 1) {
    set(library_, functions.set_layout, layout, lt::kBatchCount, problem_.batches);
    set(library_, functions.set_layout, layout, lt::kBatchStride, matrix.batch_stride);
  }
  return owned;
}

ProductAlgorithm::Owned<lt::Preference> ProductAlgorithm::describe_preference() const {
  const lt::Functions& functions = library_.functions;
  const ByRole<StoredMatrix>& matrices = problem_.matrices;
  lt::Preference* preference = nullptr;
  library_.check(functions.create_preference(&preference), "describing a product");
  Owned<lt::Preference> owned(preference, functions.destroy_preference);
  const auto put = [&](int32_t attribute, auto value) {
    set(library_, functions.set_preference, preference, attribute, value);
  };
  put(lt::kMaxWorkspace, static_cast<uint64_t>(problem_.scratch_bytes));
  // The other ways to split the depth round each partial sum to the result's dtype.
  if (matrices[Out].type != sum_type(problem_)) put(lt::kReductionMask, lt::kReduceInComputeType);
  int32_t attribute = lt::kAlignmentOfA;
  for (const MatrixRole role : {B, A, added_, Out}) {
    // Kernels read the bias in pieces as wide as those that they write.
    const bool with_bias = role == Out && matrices[Bias].exists();
    put(attribute++,
        std::min(matrices[role].alignment, matrices[with_bias ? Bias : role].alignment));
  }
  return owned;
}

void ProductAlgorithm::point_at(const ByRole<CUdeviceptr>& addresses) const {
  for (const auto& [role, attribute] :
       {std::pair(Bias, lt::kBiasPointer), std::pair(ScaleB, lt::kScaleAPointer),
        std::pair(ScaleA, lt::kScaleBPointer)}) {
    if (!problem_.matrices[role].exists()) continue;
    set(library_, library_.functions.set_operation, operation_.get(), attribute, addresses[role]);
  }
}

lt::Status ProductAlgorithm::enqueue(const ByRole<CUdeviceptr>& addresses, double alpha,
                                     double beta, CUdeviceptr scratch, CUstream stream) const {
  point_at(addresses);
  const uint64_t of_product = factor(alpha, sum_type(problem_));
  const uint64_t of_addend = factor(added_ == Addend ? beta : 0, sum_type(problem_));
  const auto at = [&](MatrixRole role) { return std::bit_cast<void*>(addresses[role]); };
  const auto& [a, b, c, d] = layouts_;
  return library_.functions.multiply(library_.handle, operation_.get(), &of_product, at(B), a.get(),
                                     at(A), b.get(), &of_addend, at(added_), c.get(), at(Out),
                                     d.get(), &algorithm_, std::bit_cast<void*>(scratch),
                                     problem_.scratch_bytes, stream);
}

std::shared_ptr<const ProductAlgorithm> Products::algorithm(const ProductProblem& problem,
                                                            const ByRole<CUdeviceptr>& addresses) {
  if (const auto known = algorithms_.find(problem); known != algorithms_.end()) {
    return known->second;
  }
  if (algorithms_.size() == kMostAlgorithms) algorithms_.clear();
  const ContextScope scope(device_);
  const RelaxedCapture relaxed(*device_.driver);
  auto algorithm = std::make_shared<const ProductAlgorithm>(library_, problem, addresses);
  return algorithms_[problem] = std::move(algorithm);
}

}  // namespace kernship::core
