// The one table through which the runtime reaches cuBLASLt.
#pragma once

#include <span>

#include "runtime/cublas_lt_abi.hpp"
#include "runtime/driver.hpp"

namespace kernship::core {

// The functions of the first of these libraries that opens. Throws KS_UNSUPPORTED if none does.
lt::Functions open_cublas_lt(std::span<const char* const> names);

// The library as one device uses it. The emulated driver comes with an emulated one.
struct CublasLt {
  // Opens the library at first use. A device's handle lasts as long as the process.
  explicit CublasLt(const Device& device);

  void check(lt::Status status, const char* doing) const {
    if (status != lt::kSuccess) raise(status, doing);
  }
  [[noreturn, gnu::cold]] void raise(lt::Status status, const std::string& doing) const;

  const lt::Functions& functions;
  lt::Handle* handle = nullptr;
};

}  // namespace kernship::core
