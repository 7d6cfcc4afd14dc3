#include "runtime/product.hpp"

#include <functional>
#include <numeric>

#include "emulated.hpp"
#include "emulation/host_cublas_lt.hpp"
#include "product_op.hpp"

namespace kernship::core {
namespace {

constexpr size_t kWeights = 0;
constexpr size_t kBias = 256;
constexpr size_t kX = 512;
constexpr size_t kY = 8192;

// Counts the questions to the library's heuristic.
class Multiplying : public Emulated {
 public:
  void SetUp() override {
    Emulated::SetUp();
    op = product_op();
    std::iota(numbers(kWeights), numbers(kWeights) + kColumns * kDepth, 1.0F);
    std::iota(numbers(kBias), numbers(kBias) + kColumns, 100.0F);
    std::iota(numbers(kX), numbers(kX) + 64, 0.0F);
    questions = 0;
    original = emulated_cublas_lt();
    emulated_cublas_lt().suggest = [](auto... arguments) {
      ++questions;
      return original.suggest(arguments...);
    };
  }

  void TearDown() override {
    emulated_cublas_lt() = original;
    EXPECT_EQ(emulated_descriptor_count(), 0U);
    Emulated::TearDown();
  }

  float* numbers(size_t offset) { return reinterpret_cast<float*>(&memory.at(offset)); }

  std::vector<float> multiply(Context& context, int64_t rows, size_t x = kX) {
    context.hold(std::array{tensor(kWeights, {kColumns, kDepth}), tensor(kBias, {kColumns})});
    run(context, {tensor(x, {rows, kDepth})}, {tensor(kY, {rows, kColumns})});
    return {numbers(kY), numbers(kY) + rows * kColumns};
  }

  static inline size_t questions = 0;
  static inline lt::Functions original;
};

TEST_F(Multiplying, RowsTimesWeightsPlusBias) {
  Context context = prepare();
  EXPECT_EQ(multiply(context, 2), (std::vector<float>{108, 118, 126, 163}));
  EXPECT_EQ(multiply(context, 1, kX + 4), (std::vector<float>{114, 133}));
  EXPECT_TRUE(multiply(context, 0).empty());
}

TEST_F(Multiplying, EqualProductsAskOncePerSizeAndAlignment) {
  op.variants[0].steps.resize(5, op.variants[0].steps[0]);
  Context context = prepare();
  for (const int64_t rows : {2, 3, 2, 2, 3}) multiply(context, rows);
  EXPECT_EQ(questions, 2U);
  for (const size_t x : {kX + 16, kX + 32, kX + 256, kX + 4}) multiply(context, 2, x);
  EXPECT_EQ(questions, 4U);
}

TEST_F(Multiplying, TheAlgorithmsThatAreKeptAreBounded) {
  const Device device = Device::open(0);
  Products products(device);
  ProductProblem problem;
  for (const MatrixRole role : {MatrixRole::A, MatrixRole::B, MatrixRole::Out}) {
    problem.matrices[role] = {MatrixType::Float32, false, 4, 1, 1, 1, 0};
  }
  const auto first = products.algorithm(problem, {});
  const size_t each = emulated_descriptor_count();
  while (std::cmp_less(++problem.scratch_bytes, 2 * Products::kMostAlgorithms)) {
    ASSERT_TRUE(products.algorithm(problem, {})->found());
    ASSERT_LE(emulated_descriptor_count(), each * (Products::kMostAlgorithms + 1));
  }
}

TEST_F(Multiplying, PartialSumsOfHalvesStayInFloat32) {
  static uint32_t mask = 0;
  emulated_cublas_lt().set_preference = [](auto* to, int32_t attribute, const void* value,
                                           size_t bytes) {
    if (attribute == lt::kReductionMask) std::memcpy(&mask, value, sizeof mask);
    return original.set_preference(to, attribute, value, bytes);
  };
  for (Matrix& matrix : product_of(op).matrices) matrix.dtype_bits = 16;
  Context context = prepare();
  multiply(context, 2);
  EXPECT_EQ(mask, lt::kReduceInComputeType);
}

using Change = std::function<void(ProductData&)>;

TEST_F(Multiplying, MatricesMustLieWithinTheirBuffers) {
  const uint32_t four = constant(op, 4);
  const uint32_t negative = constant(op, -4);
  const uint32_t huge = constant(op, INT64_MAX / 2);
  const ProductData sound = product_of(op);
  for (const auto& [change, cause] : std::vector<std::pair<Change, const char*>>{
           {[&](auto& p) { p.matrices[0].leading = four; }, "does not fit in x"},
           {[&](auto& p) { p.matrices[0].leading = huge; }, "does not fit in x"},
           {[&](auto& p) { p.matrices[1].start = {2, four}; }, "does not fit in w"},
           {[&](auto& p) { p.matrices[2].start = {1, negative}; }, "does not fit in y"},
           {[&](auto& p) { p.matrices[3].start = {3, four}; }, "does not fit in bias"},
           {[&](auto& p) { p.matrices[3].start = {2, kOne}; }, "not a multiple"},
           {[&](auto& p) { p.matrices[0].leading = kOne; }, "overlap"},
           {[&](auto& p) { p.batches = four; }, "overlap"},
           {[&](auto& p) { p.depth = kZero; }, "a depth of 0"}}) {
    change(product_of(op) = sound);
    Context context = prepare();
    EXPECT_TRUE(refuses([&] { multiply(context, 2); }, cause)) << cause;
    EXPECT_FALSE(*numbers(kY) > 0) << "it has multiplied";
  }
}

TEST_F(Multiplying, AProductWithNoKernelIsRefusedBeforeAnyStep) {
  emulated_cublas_lt().suggest = [](auto...) { return lt::kNotSupported; };
  Context context = prepare();
  EXPECT_TRUE(refuses([&] { multiply(context, 2); }, "cuBLASLt has no kernel"));
}

TEST(ProductFormat, FlawsAreFoundOnLoading) {
  for (const auto& [change, cause] : std::vector<std::pair<Change, const char*>>{
           {[](auto& p) { p.matrices.resize(2); }, "once each"},
           {[](auto& p) { p.matrices[3].role = MatrixRole::A; }, "once each"},
           {[](auto& p) { p.matrices[3].role = MatrixRole{9}; }, "does not suit"},
           {[](auto& p) { p.matrices[3].role = MatrixRole::ScaleA; }, "does not suit"},
           {[](auto& p) { p.matrices[1].dtype_bits = 16; }, "cannot be multiplied"},
           {[](auto& p) { p.matrices[2].by_columns = true; }, "by columns"},
           {[](auto& p) { p.matrices[2].start = {2, kZero}; }, "not declared as state"},
           {[](auto& p) { p.matrices[0].start = {5, kZero}; }, "does not exist"},
           {[](auto& p) { p.matrices[0].leading = 99; }, "does not exist"},
           {[](auto& p) { p.rows = 99; }, "does not exist"},
           {[](auto& p) { p.scratch = 1; }, "not a temporary"}}) {
    OpData op = product_op();
    change(product_of(op));
    EXPECT_TRUE(refuses([&] { Op::build(op); }, cause)) << cause;
  }
  OpData op = product_op();
  op.variants[0].steps[0].product.clear();
  EXPECT_TRUE(refuses([&] { Op::build(op); }, "must describe one product"));
}

TEST(CublasLt, ItsAbsenceNamesTheLibraryAndTheRemedy) {
  const auto open = [] { open_cublas_lt(std::array{"libcublasLt.so.absent"}); };
  EXPECT_TRUE(refuses(open, "libcublasLt.so.absent cannot be opened; install"));
}

}  // namespace
}  // namespace kernship::core
