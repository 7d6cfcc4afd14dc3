#include "hosts/python/captures.hpp"

#include "hosts/python/bindings.hpp"

namespace kernship::core {

// No bytecode runs here, so no other thread gets a turn.
bool capture_if_safe(const std::function<void()>& capture) {
  const nb::gil_scoped_acquire held;
  const nb::dict frames = nb::cast<nb::dict>(nb::handle(PySys_GetObject("_current_frames"))());
  // The waits of streams and events are methods, and have longer qualified names.
  const nb::str waiting("synchronize");
  for (const auto [thread, frame] : frames) {
    if (waiting.equal(frame.attr("f_code").attr("co_qualname"))) return false;
  }
  capture();
  return true;
}

}  // namespace kernship::core
