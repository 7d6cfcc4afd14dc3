// One kernship node of an ONNX Runtime session. docs/format.md describes the node.
#pragma once

#include <core/session/onnxruntime_c_api.h>

#include <memory>

#include "runtime/context_pool.hpp"

namespace kernship::core {

// Throws the status, if there is one.
void check(const OrtApi& api, OrtStatus* status);

class OrtNode {
 public:
  OrtNode(const OrtApi& api, const OrtKernelInfo* info, bool on_cpu);

  // Safe to call from many threads.
  void compute(OrtKernelContext* raw);

  [[nodiscard]] const OrtApi& api() const { return api_; }

 private:
  const OrtApi& api_;
  bool on_cpu_;
  std::shared_ptr<const Op> op_;
  ContextPool contexts_;
};

}  // namespace kernship::core
