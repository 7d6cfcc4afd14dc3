"""Learns a kernel's parameter types from the compiler.

A C++ template in the header `PROBE` encodes each parameter's type as a number. The numbers become
the arguments of a variable template, and can be read off its mangled name. Typedefs, macros and
templates are thus resolved by C++ itself.
"""

import enum
import re
from dataclasses import dataclass

import torch


class Element(enum.IntEnum):
    """The kind of scalar that a parameter holds or points to."""

    OTHER = 0
    VOID = 1
    POINTER = 2
    BOOL = 3
    CHAR = 4
    SIGNED = 5
    UNSIGNED = 6
    FLOAT = 7
    BFLOAT = 8
    E4M3 = 9
    E5M2 = 10


# For each dtype: its kind of element, its C++ type, and the header that declares that type.
CPP_TYPES = {
    torch.bool: (Element.BOOL, "bool", ""),
    torch.int8: (Element.SIGNED, "signed char", ""),
    torch.int16: (Element.SIGNED, "short", ""),
    torch.int32: (Element.SIGNED, "int", ""),
    torch.int64: (Element.SIGNED, "long long", ""),
    torch.uint8: (Element.UNSIGNED, "unsigned char", ""),
    torch.uint16: (Element.UNSIGNED, "unsigned short", ""),
    torch.uint32: (Element.UNSIGNED, "unsigned int", ""),
    torch.uint64: (Element.UNSIGNED, "unsigned long long", ""),
    torch.float16: (Element.FLOAT, "__half", "cuda_fp16.h"),
    torch.float32: (Element.FLOAT, "float", ""),
    torch.float64: (Element.FLOAT, "double", ""),
    torch.bfloat16: (Element.BFLOAT, "__nv_bfloat16", "cuda_bf16.h"),
    torch.float8_e4m3fn: (Element.E4M3, "__nv_fp8_e4m3", "cuda_fp8.h"),
    torch.float8_e5m2: (Element.E5M2, "__nv_fp8_e5m2", "cuda_fp8.h"),
}
_DTYPES = {(element, dtype.itemsize): dtype for dtype, (element, _, _) in CPP_TYPES.items()}


def _vectors(stem: str) -> list[str]:
    return [f"{stem}{lanes}" for lanes in (1, 2, 3, 4)]


# Other types that hold one or several elements of a dtype.
_ALSO = {
    torch.int8: _vectors("char"),
    torch.int16: _vectors("short"),
    torch.int32: _vectors("int"),
    torch.int64: ["long", "long2", "longlong2"],
    torch.uint8: _vectors("uchar"),
    torch.uint16: _vectors("ushort"),
    torch.uint32: _vectors("uint"),
    torch.uint64: ["unsigned long", "ulong2", "ulonglong2"],
    torch.float16: ["__half2", "cutlass::half_t"],
    torch.float32: _vectors("float"),
    torch.float64: ["double2"],
    torch.bfloat16: ["__nv_bfloat162", "cutlass::bfloat16_t"],
    torch.float8_e4m3fn: ["__nv_fp8x2_e4m3", "__nv_fp8x4_e4m3", "cutlass::float_e4m3_t"],
    torch.float8_e5m2: ["__nv_fp8x2_e5m2", "__nv_fp8x4_e5m2", "cutlass::float_e5m2_t"],
}
_KNOWN = {
    name: element | dtype.itemsize << 4
    for dtype, (element, own, _) in CPP_TYPES.items()
    for name in (own, *_ALSO.get(dtype, ()))
} | {"char": Element.CHAR | 1 << 4, "void": int(Element.VOID)}
_NEWLINE = "\n"

# The number for a parameter holds, from its lowest bit: the Element (4 bits), the element's size in
# bytes (4), whether the parameter is a pointer (1), whether it points to const (1), the alignment
# (22), and then the size.
PROBE_NAME = "kernship_probe.h"
PROBE = f"""
{" ".join(f"struct {name};" for name in _KNOWN if name.startswith("__"))}
namespace cutlass {{ {" ".join(f"struct {n[9:]};" for n in _KNOWN if n.startswith("cutlass"))} }}
namespace kernship_probe {{
template <long long N> struct number {{ static constexpr long long value = N; }};
template <class T, bool = __is_enum(T)> struct element : number<{Element.OTHER}> {{}};
{_NEWLINE.join(f"template <> struct element<{t}> : number<{n}> {{}};" for t, n in _KNOWN.items())}
template <class T> struct element<T, true> : element<__underlying_type(T)> {{}};
template <class T> struct element<T*, false> : number<{Element.POINTER}> {{}};
template <class T> struct element<T* __restrict__, false> : number<{Element.POINTER}> {{}};
template <class T, size_t N> struct element<T[N], false> : element<T> {{}};
template <class T, class = void> struct extent : number<1 << 10> {{}};
template <class T> struct extent<T, decltype(void(sizeof(T)))>
    : number<(long long)alignof(T) << 10 | (long long)sizeof(T) << 32> {{}};
template <class T> struct object : number<element<T>::value | extent<T>::value> {{}};
template <> struct object<void> : number<{Element.VOID} | 1 << 10> {{}};
template <class T> struct pointee : number<object<T>::value | 1 << 8> {{}};
template <class T> struct pointee<const T> : number<object<T>::value | 3 << 8> {{}};
template <class T> struct pointee<volatile T> : pointee<T> {{}};
template <class T> struct pointee<const volatile T> : pointee<const T> {{}};
template <class T> struct parameter : object<T> {{}};
template <class T> struct parameter<T&> : number<{Element.POINTER}> {{}};
template <class T> struct parameter<T*> : pointee<T> {{}};
template <class T> struct parameter<T* __restrict__> : pointee<T> {{}};
template <long long...> struct numbers;
template <class F> struct describe;
template <class... T> struct describe<void (*)(T...)> {{
  using type = numbers<parameter<T>::value...>;
}};
template <class... T> struct describe<void (*)(T...) noexcept> : describe<void (*)(T...)> {{}};
template <class> __device__ char parameters;
}}
"""


def probe_for(entry: str) -> str:
    """The NVRTC name expression whose mangled symbol encodes the parameter types of `entry`."""
    return f"&kernship_probe::parameters<kernship_probe::describe<decltype(&{entry})>::type>"


@dataclass(frozen=True)
class CudaParameter:
    """The declared type of one kernel parameter.

    For a pointer, `element`, `alignment` and `size` describe what it points to.
    """

    element: Element
    element_bytes: int
    is_pointer: bool
    is_const: bool
    alignment: int
    size: int

    @property
    def bytes(self) -> int:
        return 8 if self.is_pointer else self.size

    @property
    def dtype(self) -> torch.dtype | None:
        element = Element.SIGNED if self.element is Element.CHAR else self.element
        return _DTYPES.get((element, self.element_bytes))

    @property
    def is_tensor_map(self) -> bool:
        """Whether this is a CUtensorMap, or a struct that CUTLASS or others use in its place."""
        opaque = not self.is_pointer and self.element is Element.OTHER
        return opaque and self.size == 128 and self.alignment >= 64

    def __str__(self) -> str:
        if self.is_tensor_map:
            return "CUtensorMap"
        if self.dtype is not None:
            name = "char" if self.element is Element.CHAR else CPP_TYPES[self.dtype][1]
            lanes = self.size // self.element_bytes
            name += f"[{lanes}]" if lanes > 1 else ""
        elif self.element is Element.POINTER:
            name = "T*" if self.is_pointer else "a reference"
        else:
            name = "void" if self.element is Element.VOID else f"a {self.size}-byte struct"
        return f"{'const ' * self.is_const}{name}{'*' * self.is_pointer}"


def read(symbol: str) -> tuple[CudaParameter, ...]:
    """Decode the parameter types from the mangled symbol of a `probe_for` expression."""
    return tuple(
        CudaParameter(
            Element(n & 15),
            n >> 4 & 15,
            bool(n >> 8 & 1),
            bool(n >> 9 & 1),
            n >> 10 & 0x3FFFFF,
            n >> 32,
        )
        for n in map(int, re.findall(r"Lx(\d+)E", symbol))
    )
