#include "emulation/host_cublas_lt.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <string>

#include "emulation/host_graphs.hpp"
#include "emulation/host_matrices.hpp"
#include "op/error.hpp"

namespace kernship::lt {

struct Handle {};

struct Operation {
  int32_t compute = 0;
  core::MatrixType scale = core::MatrixType::Unknown;
  int32_t transpose_a = 0;
  int32_t transpose_b = 0;
  uint32_t epilogue = 1;
  const std::byte* bias = nullptr;
  const std::byte* scale_a = nullptr;
  const std::byte* scale_b = nullptr;
  int8_t fast_accumulate = 0;
};

struct Layout : core::HostMatrix {};

struct Preference {
  uint64_t workspace = 0;
  uint32_t reductions = 7;
  std::array<uint32_t, 4> alignments{256, 256, 256, 256};
};

}  // namespace kernship::lt

namespace kernship::core {
namespace {

using enum MatrixType;

// An algorithm's first four words are the alignments that it assumes. This one is the scratch
// memory that it takes.
constexpr size_t kScratchWord = 4;
constexpr uint64_t kMostScratch = 4096;

thread_local std::string error_text;
std::atomic<size_t> descriptors = 0;

struct Rejection : std::runtime_error {
  Rejection(lt::Status code, const char* rule)
      : std::runtime_error(cat("the emulated library requires that ", rule)), status(code) {}
  lt::Status status;
};

void valid(bool holds, const char* rule) {
  if (!holds) throw Rejection(lt::kInvalidValue, rule);
}

void supported(bool holds, const char* rule) {
  if (!holds) throw Rejection(lt::kNotSupported, rule);
}

template <typename Body>
lt::Status call(Body body) {
  try {
    body();
    return lt::kSuccess;
  } catch (const Rejection& rejection) {
    error_text = rejection.what();
    return rejection.status;
  } catch (const std::exception& error) {
    error_text = error.what();
    return lt::kInvalidValue;
  }
}

template <typename T>
lt::Status create(T** made, const T& model) {
  *made = new T(model);
  ++descriptors;
  return lt::kSuccess;
}

template <typename T>
lt::Status destroy(T* described) {
  delete described;
  --descriptors;
  return lt::kSuccess;
}

template <typename T>
lt::Status assign(T& field, const void* value, size_t bytes) {
  return call([&] {
    valid(bytes == sizeof field, "an attribute has its own size");
    std::memcpy(static_cast<void*>(&field), value, bytes);
  });
}

lt::Status unknown_attribute() {
  return call([] { valid(false, "an attribute is one that it emulates"); });
}

lt::Status set_operation(lt::Operation* to, int32_t attribute, const void* value, size_t bytes) {
  switch (attribute) {
    case lt::kTransposeA: return assign(to->transpose_a, value, bytes);
    case lt::kTransposeB: return assign(to->transpose_b, value, bytes);
    case lt::kEpilogue: return assign(to->epilogue, value, bytes);
    case lt::kBiasPointer: return assign(to->bias, value, bytes);
    case lt::kScaleAPointer: return assign(to->scale_a, value, bytes);
    case lt::kScaleBPointer: return assign(to->scale_b, value, bytes);
    case lt::kFastAccumulate: return assign(to->fast_accumulate, value, bytes);
    default: return unknown_attribute();
  }
}

lt::Status set_layout(lt::Layout* to, int32_t attribute, const void* value, size_t bytes) {
  switch (attribute) {
    case lt::kBatchCount: return assign(to->batches, value, bytes);
    case lt::kBatchStride: return assign(to->batch_stride, value, bytes);
    default: return unknown_attribute();
  }
}

lt::Status set_preference(lt::Preference* to, int32_t attribute, const void* value, size_t bytes) {
  if (attribute == lt::kMaxWorkspace) return assign(to->workspace, value, bytes);
  if (attribute == lt::kReductionMask) return assign(to->reductions, value, bytes);
  const auto matrix = static_cast<size_t>(attribute - lt::kAlignmentOfA);
  return matrix < 4 ? assign(to->alignments[matrix], value, bytes) : unknown_attribute();
}

void check_types(const lt::Operation& operation, const HostProduct& product) {
  const MatrixType in = product.a.type;
  const MatrixType out = product.d.type;
  const MatrixType sum = in == Float64 ? Float64 : in == Int8 ? Int32 : Float32;
  const int32_t compute = in == Float64 ? lt::kCompute64F
                          : in == Int8  ? lt::kCompute32I
                                        : lt::kCompute32F;
  supported(operation.scale == sum && (operation.compute == compute || (product.tf32 && in == sum)),
            "the compute and scale types suit the matrices");
  supported(product.c.type == out, "C and D have one type");
  if (is_byte_float(in)) {
    supported(is_byte_float(product.b.type) && (in == E4M3 || product.b.type == E4M3),
              "one of two matrices of 8-bit floats is e4m3");
    return;
  }
  supported(in == product.b.type && (out == sum || out == in), "the matrices' types agree");
  valid(product.scale_a == nullptr && product.scale_b == nullptr && operation.fast_accumulate == 0,
        "only 8-bit floats have scales or fast sums");
  supported(in != Int8 || product.bias == nullptr, "int32 results have no bias");
}

// All but the addresses of the four matrices.
HostProduct checked(const lt::Operation& operation, const HostMatrix& a, const HostMatrix& b,
                    const HostMatrix& c, const HostMatrix& d) {
  HostProduct product{a, b, c, d};
  product.a.transposed = operation.transpose_a == 1;
  product.b.transposed = operation.transpose_b == 1;
  product.bias = operation.epilogue == lt::kEpilogueBias ? operation.bias : nullptr;
  product.scale_a = operation.scale_a;
  product.scale_b = operation.scale_b;
  product.tf32 = operation.compute == lt::kComputeTf32;
  valid(operation.epilogue != lt::kEpilogueBias || product.bias != nullptr, "a bias is given");
  valid(product.a.used_rows() == d.rows && product.b.used_columns() == d.columns &&
            product.a.used_columns() == product.b.used_rows() && c.rows == d.rows &&
            c.columns == d.columns,
        "the matrices' sizes agree");
  for (const HostMatrix& matrix : {a, b, c, d}) {
    valid(matrix.rows > 0 && matrix.columns > 0, "no matrix is empty");
    valid(matrix.leading >= matrix.rows, "a leading dimension is at least the number of rows");
    valid(matrix.batches == d.batches, "all matrices have one batch count");
    supported(matrix.batches < 65536, "there are fewer than 2^16 batches");
  }
  check_types(operation, product);
  return product;
}

// The tensor cores' rules for 8-bit numbers.
void check_bytes(const HostProduct& product, const std::array<uint32_t, 4>& alignments) {
  if (bytes_of_one(product.a.type) > 1) return;
  supported(product.a.transposed && !product.b.transposed, "only A is transposed");
  const int64_t multiple = product.a.type == Int8 ? 4 : 16;
  supported(std::ranges::min(alignments) >= multiple, "the matrices' addresses are aligned");
  for (const HostMatrix& matrix : {product.a, product.b, product.d}) {
    const int64_t bytes = bytes_of_one(matrix.type);
    supported(matrix.leading * bytes % multiple == 0 && matrix.rows * bytes % multiple == 0,
              "the matrices' columns are aligned");
  }
  supported(product.d.rows % 4 == 0, "the result's rows are a multiple of 4");
}

lt::Status suggest(lt::Handle* /*handle*/, lt::Operation* operation, lt::Layout* a, lt::Layout* b,
                   lt::Layout* c, lt::Layout* d, lt::Preference* preference, int /*wanted*/,
                   lt::Suggestion* best, int* count) {
  *count = 0;
  return call([&] {
    check_bytes(checked(*operation, *a, *b, *c, *d), preference->alignments);
    *best = {};
    std::ranges::copy(preference->alignments, best->algorithm.data.begin());
    best->workspace_bytes = std::min(preference->workspace, kMostScratch);
    best->algorithm.data[kScratchWord] = best->workspace_bytes;
    *count = 1;
  });
}

lt::Status multiply(lt::Handle* /*handle*/, lt::Operation* operation, const void* alpha,
                    const void* a, lt::Layout* a_layout, const void* b, lt::Layout* b_layout,
                    const void* beta, const void* c, lt::Layout* c_layout, void* d,
                    lt::Layout* d_layout, const lt::Algorithm* algorithm, void* scratch,
                    size_t scratch_bytes, CUstream stream) {
  return call([&] {
    HostProduct product = checked(*operation, *a_layout, *b_layout, *c_layout, *d_layout);
    const uint64_t* alignment = algorithm->data.data();
    for (const auto& [matrix, data] : {std::pair(&product.a, a),
                                       std::pair(&product.b, b),
                                       std::pair(&product.c, c),
                                       {&product.d, d}}) {
      matrix->data = static_cast<std::byte*>(const_cast<void*>(data));
      supported(std::bit_cast<uintptr_t>(data) % *alignment++ == 0,
                "the matrices are as aligned as the algorithm assumes");
    }
    const size_t used = algorithm->data[kScratchWord];
    valid(std::bit_cast<uintptr_t>(scratch) % 256 == 0, "the workspace is aligned to 256 bytes");
    supported(used <= scratch_bytes, "the workspace is as large as the algorithm needs");
    product.alpha = read_number(operation->scale, alpha);
    product.beta = read_number(operation->scale, beta);
    // Whatever else was kept in the scratch memory is lost, as on a GPU.
    emulated_enqueue(stream, [=] {
      std::fill_n(static_cast<std::byte*>(scratch), used, std::byte{0xff});
      compute(product);
    });
  });
}

lt::Functions make_functions() {
  lt::Functions functions;
  functions.create = [](lt::Handle** handle) {
    static lt::Handle only;
    *handle = &only;
    return lt::kSuccess;
  };
  functions.status_text = [](lt::Status) { return error_text.c_str(); };
  functions.create_operation = [](lt::Operation** made, int32_t compute, int32_t scale) {
    return create(made, {compute, static_cast<MatrixType>(scale)});
  };
  functions.create_layout = [](lt::Layout** made, int32_t type, uint64_t rows, uint64_t columns,
                               int64_t leading) {
    return create(made, {{static_cast<MatrixType>(type), static_cast<int64_t>(rows),
                          static_cast<int64_t>(columns), leading}});
  };
  functions.create_preference = [](lt::Preference** made) { return create(made, {}); };
  functions.set_operation = set_operation;
  functions.set_layout = set_layout;
  functions.set_preference = set_preference;
  functions.destroy_operation = destroy;
  functions.destroy_layout = destroy;
  functions.destroy_preference = destroy;
  functions.suggest = suggest;
  functions.multiply = multiply;
  return functions;
}

}  // namespace

lt::Functions& emulated_cublas_lt() {
  static lt::Functions functions = make_functions();
  return functions;
}

size_t emulated_descriptor_count() { return descriptors; }

extern "C" KS_API const lt::Functions* kernship_emulated_cublas_lt() {
  return &emulated_cublas_lt();
}

}  // namespace kernship::core
