#pragma once

#include <memory>

#include "runtime/driver.hpp"

namespace kernship::core {

// Has `enqueue` put work on a new stream, and waits for that work. The default stream would break
// someone's stream capture.
template <typename Enqueue>
void run_and_wait(const Device& device, const char* doing, Enqueue enqueue) {
  const Driver& driver = *device.driver;
  const ContextScope scope(device);
  const RelaxedCapture relaxed(driver);
  CUstream raw = nullptr;
  driver.check(driver.cuStreamCreate(&raw, CU_STREAM_NON_BLOCKING), "creating a stream");
  const std::unique_ptr<CUstream_st, decltype(driver.cuStreamDestroy)> stream(
      raw, driver.cuStreamDestroy);
  enqueue(raw);
  driver.check(driver.cuStreamSynchronize(raw), doing);
}

}  // namespace kernship::core
