// Keeps the runtime's stream captures apart from Python threads that wait for the whole device.
#pragma once

#include <functional>

namespace kernship::core {

// A `CaptureWrapper`. If torch.cuda.synchronize() overlaps a capture, it fails or crashes in the
// driver. So this captures only while no thread is in such a call, and holds the GIL to keep it so.
bool capture_if_safe(const std::function<void()>& capture);

}  // namespace kernship::core
