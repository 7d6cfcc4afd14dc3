#include "emulation/host_graphs.hpp"

#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <vector>

#include "emulation/host_calls.hpp"

namespace kernship::core {
namespace {

using Work = std::function<void()>;

// Of fixed size, so that a test can count the runtime's allocations alone.
struct Node {
  size_t index = 0;
  CUgraphNodeParams params{};
  std::array<uint64_t, 512> words{};
  std::array<uint16_t, 512> starts{};
  std::array<CUlaunchAttribute, 4> attributes{};
  unsigned num_attributes = 0;
  Work work;  // of a stand-in library, which shows as a kernel whose `extra` points to this

  void set(const CUgraphNodeParams& given);
  void run(CUstream stream);
};

// A node's handle is its address. An executable graph is a copy, and finds its node by index.
using Chain = std::deque<Node>;

struct Capture {
  Chain* graph = nullptr;
  CUgraphNode last = nullptr;
};

struct Streams {
  std::mutex mutex;
  std::map<CUstream, Capture> captures;  // with no graph for those of `set_emulated_capture`
  std::set<CUstream> foreign;
};

// Never destroyed, since an op may be freed at exit. Made early, so that no run allocates it.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
Streams& all_streams = *new Streams;

std::atomic<size_t> graphs = 0;

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

Node& node_of(CUgraphNode handle) { return *reinterpret_cast<Node*>(handle); }

template <typename Handle>
Chain& chain_of(Handle handle) {
  return *reinterpret_cast<Chain*>(handle);
}

void Node::set(const CUgraphNodeParams& given) {
  params = given;
  if (given.type != CU_GRAPH_NODE_TYPE_KERNEL) return;
  const CUDA_KERNEL_NODE_PARAMS_v3& kernel = given.kernel;
  if (kernel.extra != nullptr) {
    work = *reinterpret_cast<Work*>(kernel.extra);
    return;
  }
  require(kernel.gridDimX > 0 && kernel.gridDimY > 0 && kernel.gridDimZ > 0,
          "a node cannot have an empty grid");
  const std::span<const uint32_t> widths = emulated_param_bytes(kernel.func);
  size_t start = 0;
  for (size_t i = 0; i < widths.size(); ++i) {
    const size_t end = start + (widths[i] + 7) / 8;
    require(end <= words.size(), "a node has over 4 KB of parameters");
    starts.at(i) = static_cast<uint16_t>(start);
    std::memcpy(&words[start], kernel.kernelParams[i], widths[i]);
    start = end;
  }
}

void Node::run(CUstream stream) {
  if (work) {
    work();
  } else if (params.type == CU_GRAPH_NODE_TYPE_MEMSET) {
    const CUDA_MEMSET_NODE_PARAMS_v2& fill = params.memset;
    for (size_t i = 0; i < fill.width; ++i) {
      std::memcpy(std::bit_cast<void*>(fill.dst + i * fill.elementSize), &fill.value,
                  fill.elementSize);
    }
  } else if (params.type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    const CUDA_MEMCPY3D& copy = params.memcpy.copyParams;
    std::memmove(std::bit_cast<void*>(copy.dstDevice), std::bit_cast<void*>(copy.srcDevice),
                 copy.WidthInBytes);
  } else {
    const CUDA_KERNEL_NODE_PARAMS_v3& k = params.kernel;
    std::array<void*, 512> arguments{};
    for (size_t i = 0; i < emulated_param_bytes(k.func).size(); ++i) {
      arguments[i] = &words[starts[i]];
    }
    launch_emulated_node({k.gridDimX, k.gridDimY, k.gridDimZ, k.blockDimX, k.blockDimY, k.blockDimZ,
                          k.sharedMemBytes, stream, attributes.data(), num_attributes},
                         k.func, arguments.data());
  }
}

void require_last(const Chain& chain, std::span<const CUgraphNode> before) {
  require(
      chain.empty() ? before.empty() : before.size() == 1 && &node_of(before[0]) == &chain.back(),
      "only chains of nodes are emulated");
}

CUgraphNode append(Chain& chain, const CUgraphNodeParams& params) {
  Node& node = chain.emplace_back();
  node.index = chain.size() - 1;
  node.set(params);
  return reinterpret_cast<CUgraphNode>(&node);
}

CUresult add_node(CUgraphNode* handle, CUgraph graph, const CUgraphNode* before,
                  const CUgraphEdgeData* edge, size_t count, CUgraphNodeParams* params) {
  return emulated_call([&] {
    require_last(chain_of(graph), {before, count});
    *handle = append(chain_of(graph), *params);
    if (edge == nullptr || edge->type != CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC) return;
    require(
        params->type == CU_GRAPH_NODE_TYPE_KERNEL && node_of(*before).params.type == params->type,
        "a programmatic edge joins only kernels");
    Node& node = node_of(*handle);
    node.attributes[node.num_attributes++].id =
        CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  });
}

template <typename Handle>
CUresult create(Handle* handle, const Chain* model) {
  return emulated_call([&] {
    *handle = reinterpret_cast<Handle>(model == nullptr ? new Chain : new Chain(*model));
    ++graphs;
  });
}

template <typename Handle>
CUresult destroy(Handle handle) {
  delete &chain_of(handle);
  --graphs;
  return CUDA_SUCCESS;
}

// Null unless the stream is being captured. Only the capturing thread uses the entry.
Capture* capture_of(CUstream stream) {
  const std::scoped_lock lock(all_streams.mutex);
  const auto found = all_streams.captures.find(stream);
  return found == all_streams.captures.end() ? nullptr : &found->second;
}

void add_capture_functions(Driver& driver) {
  driver.cuStreamIsCapturing = [](CUstream stream, CUstreamCaptureStatus* status) {
    *status = capture_of(stream) != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                            : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  };
  driver.cuStreamBeginCaptureToGraph = [](CUstream stream, CUgraph graph, const CUgraphNode* before,
                                          const CUgraphEdgeData*, size_t count,
                                          CUstreamCaptureMode) {
    return emulated_call([&] {
      require_last(chain_of(graph), {before, count});
      const std::scoped_lock lock(all_streams.mutex);
      const Capture capture{&chain_of(graph), count == 0 ? nullptr : *before};
      require(all_streams.captures.emplace(stream, capture).second,
              "the stream is capturing already");
    });
  };
  driver.cuStreamGetCaptureInfo = [](CUstream stream, CUstreamCaptureStatus* status, cuuint64_t*,
                                     CUgraph*, const CUgraphNode** ends, const CUgraphEdgeData**,
                                     size_t* count) {
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    *ends = &capture_of(stream)->last;
    *count = **ends == nullptr ? 0 : 1;
    return CUDA_SUCCESS;
  };
  driver.cuStreamEndCapture = [](CUstream stream, CUgraph* graph) {
    *graph = reinterpret_cast<CUgraph>(capture_of(stream)->graph);
    set_emulated_capture(stream, false);
    return CUDA_SUCCESS;
  };
}

void add_query_functions(Driver& driver) {
  driver.cuStreamGetCtx = [](CUstream stream, CUcontext* context) {
    const std::scoped_lock lock(all_streams.mutex);
    *context = all_streams.foreign.contains(stream) ? nullptr : emulated_context();
    return CUDA_SUCCESS;
  };
  driver.cuGraphGetNodes = [](CUgraph graph, CUgraphNode* nodes, size_t* count) {
    *count = chain_of(graph).size();
    for (size_t i = 0; nodes != nullptr && i < *count; ++i) {
      nodes[i] = reinterpret_cast<CUgraphNode>(&chain_of(graph)[i]);
    }
    return CUDA_SUCCESS;
  };
  driver.cuGraphNodeGetType = [](CUgraphNode node, CUgraphNodeType* type) {
    *type = node_of(node).params.type;
    return CUDA_SUCCESS;
  };
  // Only the nodes of libraries are read back, and the stand-in's are all kernels.
  driver.cuGraphKernelNodeGetParams = [](CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* params) {
    *params = {};
    params->extra = reinterpret_cast<void**>(&node_of(node).work);
    return CUDA_SUCCESS;
  };
  driver.cuGraphMemsetNodeGetParams = [](CUgraphNode, CUDA_MEMSET_NODE_PARAMS*) {
    return CUDA_ERROR_NOT_SUPPORTED;
  };
}

}  // namespace

void add_graph_functions(Driver& driver) {
  add_capture_functions(driver);
  add_query_functions(driver);
  driver.cuGraphCreate = [](CUgraph* graph, unsigned) { return create(graph, nullptr); };
  driver.cuGraphAddNode = add_node;
  // These two serve only to replace a library's memset, and the stand-in makes none.
  driver.cuGraphAddDependencies = [](CUgraph, const CUgraphNode*, const CUgraphNode*,
                                     const CUgraphEdgeData*,
                                     size_t) { return CUDA_ERROR_NOT_SUPPORTED; };
  driver.cuGraphDestroyNode = [](CUgraphNode) { return CUDA_ERROR_NOT_SUPPORTED; };
  driver.cuGraphKernelNodeSetAttribute = [](CUgraphNode handle, CUkernelNodeAttrID id,
                                            const CUkernelNodeAttrValue* value) {
    Node& node = node_of(handle);
    return emulated_call([&] { node.attributes.at(node.num_attributes++) = {id, {}, *value}; });
  };
  driver.cuGraphInstantiateWithFlags = [](CUgraphExec* ready, CUgraph graph, auto /*flags*/) {
    return create(ready, &chain_of(graph));
  };
  driver.cuGraphExecNodeSetParams = [](CUgraphExec ready, CUgraphNode handle,
                                       CUgraphNodeParams* params) {
    return emulated_call([&] {
      Node& node = chain_of(ready).at(node_of(handle).index);
      require(node.params.type == params->type, "an update cannot change a node's type");
      node.set(*params);
    });
  };
  driver.cuGraphLaunch = [](CUgraphExec ready, CUstream stream) {
    return emulated_call([&] {
      require(capture_of(stream) == nullptr, "a graph was launched during a capture");
      for (Node& node : chain_of(ready)) node.run(stream);
    });
  };
  driver.cuGraphExecDestroy = destroy<CUgraphExec>;
  driver.cuGraphDestroy = destroy<CUgraph>;
}

void emulated_enqueue(CUstream stream, std::function<void()> work) {
  Capture* capture = capture_of(stream);
  if (capture == nullptr || capture->graph == nullptr) return work();
  CUgraphNodeParams params{};
  params.type = CU_GRAPH_NODE_TYPE_KERNEL;
  params.kernel.extra = reinterpret_cast<void**>(&work);
  capture->last = append(*capture->graph, params);
}

size_t emulated_graph_count() { return graphs; }

void set_emulated_capture(void* stream, bool capturing) {
  const std::scoped_lock lock(all_streams.mutex);
  all_streams.captures.erase(static_cast<CUstream>(stream));
  if (capturing) all_streams.captures[static_cast<CUstream>(stream)] = {};
}

void set_emulated_foreign(void* stream, bool foreign) {
  const std::scoped_lock lock(all_streams.mutex);
  all_streams.foreign.erase(static_cast<CUstream>(stream));
  if (foreign) all_streams.foreign.insert(static_cast<CUstream>(stream));
}

}  // namespace kernship::core
