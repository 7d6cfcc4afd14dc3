// The part of cuBLASLt's binary interface that the runtime uses, which is the same in releases 12
// and 13. It is declared here because the header comes only with the whole library. A test compares
// the two.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace kernship::lt {

struct Handle;
struct Operation;
struct Layout;
struct Preference;

struct Algorithm {
  std::array<uint64_t, 8> data;
};

// The enumerations are passed as 32-bit integers.
using Status = int32_t;
inline constexpr Status kSuccess = 0;
inline constexpr Status kInvalidValue = 7;
inline constexpr Status kNotSupported = 15;

struct Suggestion {
  Algorithm algorithm;
  size_t workspace_bytes;
  Status state;
  float waves;
  std::array<int32_t, 4> reserved;
};

inline constexpr int32_t kCompute32F = 68;
inline constexpr int32_t kCompute64F = 70;
inline constexpr int32_t kCompute32I = 72;
inline constexpr int32_t kComputeTf32 = 77;

// The attributes of an operation, each with the type of its value.
inline constexpr int32_t kTransposeA = 3;       // int32_t: 0 or 1
inline constexpr int32_t kTransposeB = 4;       // int32_t
inline constexpr int32_t kEpilogue = 7;         // uint32_t
inline constexpr int32_t kBiasPointer = 8;      // an address
inline constexpr int32_t kScaleAPointer = 17;   // an address
inline constexpr int32_t kScaleBPointer = 18;   // an address
inline constexpr int32_t kFastAccumulate = 25;  // int8_t
inline constexpr uint32_t kEpilogueBias = 4;

// Of a layout.
inline constexpr int32_t kBatchCount = 5;   // int32_t
inline constexpr int32_t kBatchStride = 6;  // int64_t

// Of a preference.
inline constexpr int32_t kMaxWorkspace = 1;   // uint64_t
inline constexpr int32_t kReductionMask = 3;  // uint32_t
inline constexpr int32_t kAlignmentOfA = 5;   // uint32_t; those of B, C and D follow
inline constexpr uint32_t kReduceInComputeType = 2;

// Each function's member of the table, its exported name, its result and its parameters.
#define KERNSHIP_LT_FUNCTIONS(X)                                                                   \
  X(create, cublasLtCreate, Status, (Handle**))                                                    \
  X(status_text, cublasLtGetStatusString, const char*, (Status))                                   \
  X(create_operation, cublasLtMatmulDescCreate, Status, (Operation**, int32_t, int32_t))           \
  X(set_operation, cublasLtMatmulDescSetAttribute, Status,                                         \
    (Operation*, int32_t, const void*, size_t))                                                    \
  X(destroy_operation, cublasLtMatmulDescDestroy, Status, (Operation*))                            \
  X(create_layout, cublasLtMatrixLayoutCreate, Status,                                             \
    (Layout**, int32_t, uint64_t, uint64_t, int64_t))                                              \
  X(set_layout, cublasLtMatrixLayoutSetAttribute, Status, (Layout*, int32_t, const void*, size_t)) \
  X(destroy_layout, cublasLtMatrixLayoutDestroy, Status, (Layout*))                                \
  X(create_preference, cublasLtMatmulPreferenceCreate, Status, (Preference**))                     \
  X(set_preference, cublasLtMatmulPreferenceSetAttribute, Status,                                  \
    (Preference*, int32_t, const void*, size_t))                                                   \
  X(destroy_preference, cublasLtMatmulPreferenceDestroy, Status, (Preference*))                    \
  X(suggest, cublasLtMatmulAlgoGetHeuristic, Status,                                               \
    (Handle*, Operation*, Layout*, Layout*, Layout*, Layout*, Preference*, int, Suggestion*,       \
     int*))                                                                                        \
  X(multiply, cublasLtMatmul, Status,                                                              \
    (Handle*, Operation*, const void*, const void*, Layout*, const void*, Layout*, const void*,    \
     const void*, Layout*, void*, Layout*, const Algorithm*, void*, size_t, CUstream))

struct Functions {
// NOLINTNEXTLINE(bugprone-macro-parentheses): declares a member.
#define KERNSHIP_LT_MEMBER(member, name, result, params) result(*member) params = nullptr;
  KERNSHIP_LT_FUNCTIONS(KERNSHIP_LT_MEMBER)
#undef KERNSHIP_LT_MEMBER
};

}  // namespace kernship::lt
