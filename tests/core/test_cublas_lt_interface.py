"""The runtime's own declarations of cuBLASLt, against NVIDIA's header and library."""

import ctypes
import re
from importlib import metadata

from support import ROOT, output_of

DECLARATIONS = ROOT / "src" / "runtime" / "cublas_lt_abi.hpp"
CONSTANTS = {
    "kSuccess": "CUBLAS_STATUS_SUCCESS",
    "kInvalidValue": "CUBLAS_STATUS_INVALID_VALUE",
    "kNotSupported": "CUBLAS_STATUS_NOT_SUPPORTED",
    "kCompute32F": "CUBLAS_COMPUTE_32F",
    "kCompute64F": "CUBLAS_COMPUTE_64F",
    "kCompute32I": "CUBLAS_COMPUTE_32I",
    "kComputeTf32": "CUBLAS_COMPUTE_32F_FAST_TF32",
    "kTransposeA": "CUBLASLT_MATMUL_DESC_TRANSA",
    "kTransposeB": "CUBLASLT_MATMUL_DESC_TRANSB",
    "kEpilogue": "CUBLASLT_MATMUL_DESC_EPILOGUE",
    "kBiasPointer": "CUBLASLT_MATMUL_DESC_BIAS_POINTER",
    "kScaleAPointer": "CUBLASLT_MATMUL_DESC_A_SCALE_POINTER",
    "kScaleBPointer": "CUBLASLT_MATMUL_DESC_B_SCALE_POINTER",
    "kFastAccumulate": "CUBLASLT_MATMUL_DESC_FAST_ACCUM",
    "kEpilogueBias": "CUBLASLT_EPILOGUE_BIAS",
    "kBatchCount": "CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT",
    "kBatchStride": "CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET",
    "kMaxWorkspace": "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES",
    "kReductionMask": "CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK",
    "kAlignmentOfA": "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES",
    "kReduceInComputeType": "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE",
}
TYPES = {"Float16": "16F", "Float32": "32F", "Float64": "64F", "BFloat16": "16BF"}
TYPES |= {"Int8": "8I", "Int32": "32I", "E4M3": "8F_E4M3", "E5M2": "8F_E5M2"}

# Each function must have our type, once NVIDIA's types are replaced by ours.
PROGRAM = """
#include <cublasLt.h>
#include <type_traits>
using namespace kernship::lt;
template <class T> struct Ours { using is = std::conditional_t<std::is_enum_v<T>, int32_t, T>; };
template <class T> using ours = typename Ours<T>::is;
template <class T> struct Ours<T*> { using is = ours<T>*; };
template <class T> struct Ours<const T*> { using is = const ours<T>*; };
template <class R, class... P> struct Ours<R(P...)> { using is = ours<R>(ours<P>...); };
#define RENAME(theirs, own) template <> struct Ours<theirs> { using is = own; };
RENAME(cublasLtContext, Handle)
RENAME(cublasLtMatmulDescOpaque_t, Operation)
RENAME(cublasLtMatrixLayoutOpaque_t, Layout)
RENAME(cublasLtMatmulPreferenceOpaque_t, Preference)
RENAME(cublasLtMatmulAlgo_t, Algorithm)
RENAME(cublasLtMatmulHeuristicResult_t, Suggestion)
#define CHECK(member, name, result, params) \\
  static_assert(std::is_same_v<ours<decltype(name)>, result params>, #name);
KERNSHIP_LT_FUNCTIONS(CHECK)
static_assert(sizeof(Algorithm) == sizeof(cublasLtMatmulAlgo_t));
static_assert(sizeof(Suggestion) == sizeof(cublasLtMatmulHeuristicResult_t));
static_assert(offsetof(Suggestion, state) == offsetof(cublasLtMatmulHeuristicResult_t, state));
static_assert(CUBLAS_OP_N == 0 && CUBLAS_OP_T == 1);
"""


def installed(pattern):
    files = metadata.files("nvidia-cublas")
    return next(file.locate() for file in files if file.match(pattern))


def test_the_declarations_match_the_header(tmp_path):
    assert set(re.findall(r"constexpr \w+ (k\w+)", DECLARATIONS.read_text())) == set(CONSTANTS)
    equal = [*CONSTANTS.items()]
    for later, matrix in enumerate("BCD", 1):
        theirs = f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{matrix}_BYTES"
        equal.append((f"kAlignmentOfA + {later}", theirs))
    types = re.findall(r"(\w+) = (\d+)", (ROOT / "src" / "op" / "product.hpp").read_text())
    assert {name for name, _ in types} == set(TYPES)
    equal += [(number, f"CUDA_R_{TYPES[name]}") for name, number in types]
    checks = "".join(f"static_assert({ours} == {theirs});\n" for ours, theirs in equal)
    (source := tmp_path / "check.cpp").write_text(PROGRAM + checks)
    headers = "-isystem", installed("cublasLt.h").parent, "-include", DECLARATIONS
    output_of("c++", "-std=c++20", "-fsyntax-only", *headers, source)


def test_the_library_takes_each_attribute_at_its_declared_size():
    """Descriptors need no GPU."""
    library, text = ctypes.CDLL(installed("libcublasLt.so.*")), DECLARATIONS.read_text()
    one = ctypes.c_int64(1)
    kinds = {"MatmulDesc": (68, 0), "MatrixLayout": (0, one, one, one), "MatmulPreference": ()}
    sections = re.split(r"// (?:The attributes of|Of) an? ", text)[1:]
    for (kind, arguments), section in zip(kinds.items(), sections, strict=True):
        described = ctypes.c_void_p()
        assert library[f"cublasLt{kind}Create"](ctypes.byref(described), *arguments) == 0
        attributes = re.findall(r"= (\d+); +// (?:u?int(\d+)_t|an address)", section)
        assert attributes
        for attribute, bits in attributes:
            size = ctypes.c_size_t(int(bits or 64) // 8)
            put = library[f"cublasLt{kind}SetAttribute"]
            assert put(described, int(attribute), ctypes.byref(one), size) == 0, attribute
        assert library[f"cublasLt{kind}Destroy"](described) == 0
