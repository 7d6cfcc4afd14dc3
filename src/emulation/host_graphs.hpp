// Emulated CUDA graphs and stream capture: chains of nodes that hold copies of their arguments.
#pragma once

#include <functional>

#include "runtime/driver.hpp"

namespace kernship::core {

void add_graph_functions(Driver& driver);

// For a stand-in library: does `work` now, or makes it a node if the stream is being captured into
// a graph. So it must own copies of its arguments.
void emulated_enqueue(CUstream stream, std::function<void()> work);

// The number of graphs and executable graphs that are alive.
size_t emulated_graph_count();

// Makes a stream report that its owner is capturing it. Its plain launches still run at once.
void set_emulated_capture(void* stream, bool capturing);

// Makes a stream report that it belongs to another context, as a green context's does.
void set_emulated_foreign(void* stream, bool foreign);

}  // namespace kernship::core
