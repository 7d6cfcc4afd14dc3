#include "runtime/plan.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "op/listing.hpp"
#include "runtime/params.hpp"

namespace kernship::core {
namespace {

using Extents = std::array<int64_t, 3>;

constexpr Extents kMaxGrid{std::numeric_limits<int32_t>::max(), 65535, 65535};
constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kMaxCluster = 16;
constexpr int64_t kMaxWorkspace = int64_t{1} << 48;
constexpr size_t kLeastGraph = 2;  // launches; fewer are no faster as a graph
constexpr const char* kBadCluster = " has a cluster that is too large or does not divide its grid";

inline Extents extents_of(const Binding& binding, const Dim3& dim) {
  return {binding.integer(dim.x()), binding.integer(dim.y()), binding.integer(dim.z())};
}

// The number of items in `extents`, or `limit` + 1 if that is not between 1 and `limit`.
int64_t volume(const Extents& extents, int64_t limit) {
  const bool sane = std::ranges::all_of(extents, [&](int64_t n) { return n >= 1 && n <= limit; });
  return sane ? std::min(extents[0] * extents[1] * extents[2], limit + 1) : limit + 1;
}

unsigned narrow(int64_t n) { return static_cast<unsigned>(n); }

std::string step_name(const Step& step) {
  return step.site.empty() ? step.name : cat(step.name, " at ", step.site);
}

}  // namespace

Plan::Plan(const Binding& binding, const Device& device, const Modules& modules)
    : binding_(binding), device_(device), arch_(modules.arch) {
  size_t temporaries = 0;
  for (const Variant& variant : binding.op().variants) {
    temporaries = std::max(temporaries, variant.temporaries.size());
  }
  temporaries_.reserve(temporaries);
  temporary_bytes_.resize(temporaries);
  addresses_.resize(first_temporary(binding.op()) + temporaries + 1);
  for (const Variant& variant : binding.op().variants) {
    std::vector<Command>& commands = variants_.emplace_back(variant.steps.size());
    for (size_t i = 0; i < commands.size(); ++i) {
      commands[i].step = &variant.steps[i];
      for (const Alternative& alternative : variant.steps[i].alternatives) {
        const Function& function = modules.functions[alternative.binary];
        if (function.handle == nullptr) continue;
        commands[i].launches.push_back(prepare(alternative, function));
      }
    }
    if (graphs_wanted()) build_graphs(commands);
  }
}

Plan::Launch Plan::prepare(const Alternative& alternative, const Function& function) const {
  // A growing list would otherwise copy launches, which would point into the originals.
  static_assert(std::is_nothrow_move_constructible_v<Launch>);
  const auto varies = [&](uint32_t expr) { return binding_.varies(expr); };
  Launch launch;
  launch.alternative = &alternative;
  launch.function = function;
  for (const Dim3& dim : {alternative.block, alternative.cluster}) {
    launch.block_varies |= varies(dim.x()) || varies(dim.y()) || varies(dim.z());
  }
  launch.words.reserve(alternative.params.size());
  launch.maps.reserve(std::ranges::count(alternative.params, ParamKind::TensorMap, &Param::kind));
  for (const Param& param : alternative.params) {
    const auto pass = [&](void* value) {
      if (param.member_at < 0) {
        launch.params.push_back(value);
      } else {
        launch.members.push_back({value, &launch.structs.back()[param.member_at], param.bytes});
      }
    };
    if (param.kind == ParamKind::Struct) {
      pass(launch.structs.emplace_back(param.bytes).data());
      continue;
    }
    if (param.kind == ParamKind::TensorMap) {
      const TensorMap& map = alternative.tensor_maps[param.index];
      const bool varying = varies(map.base.offset()) || std::ranges::any_of(map.sizes, varies) ||
                           std::ranges::any_of(map.strides, varies);
      (varying ? launch.varying : launch.constant).push_back({&param, launch.maps.size()});
      launch.maps.emplace_back().map = &map;
      pass(&launch.maps.back().encoded);
      continue;
    }
    Slot slot{&param, launch.words.size()};
    uint64_t& word = launch.words.emplace_back();
    pass(&word);
    if (param.kind == ParamKind::Null) continue;
    if (param.kind == ParamKind::RandomState) {
      launch.pointers.push_back({&word, {static_cast<uint32_t>(addresses_.size() - 1), 0}});
      continue;
    }
    if (param.kind == ParamKind::Pointer) {
      slot.index = launch.pointers.size();
      launch.pointers.push_back({&word, {}});
    }
    (varies(param.value) ? launch.varying : launch.constant).push_back(slot);
  }
  return launch;
}

// An update can change a node's kernel, sizes and arguments, but none of its launch attributes.
// Fills and copies stay outside too, since the driver may reject a change in their size or memory.
bool Plan::fits_a_graph(const Command& command) const {
  const auto is_one = [&](uint32_t expr) { return binding_.constant(expr) == 1; };
  return !command.launches.empty() &&
         std::ranges::all_of(command.launches, [&](const Launch& launch) {
           const Alternative& how = *launch.alternative;
           return !launch.function.has_host_code && !how.cooperative && !how.pdl &&
                  is_one(how.cluster.x()) && is_one(how.cluster.y()) && is_one(how.cluster.z());
         });
}

// Each node starts as a stand-in that never runs: the first launch updates them all.
void Plan::build_graphs(std::span<Command> commands) const {
  std::vector<Graph::Kernel> kernels;
  for (size_t end = 0; end <= commands.size(); ++end) {
    if (end < commands.size() && fits_a_graph(commands[end])) {
      Launch& launch = commands[end].launches.front();
      const Dim3& block = launch.alternative->block;
      const auto threads = [&](uint32_t e) { return narrow(binding_.constant(e).value_or(1)); };
      const CUlaunchConfig config{
          1,       1,       1, threads(block.x()), threads(block.y()), threads(block.z()), 0,
          nullptr, nullptr, 0};
      kernels.push_back({launch.function.handle, config, launch.params.data()});
      continue;
    }
    if (kernels.size() >= kLeastGraph) {
      commands[end - kernels.size()].graph = Graph::build(device_, kernels);
    }
    kernels.clear();
  }
}

void Plan::rebuild() {
  generation_ = 0;
  const size_t variant = binding_.variant();
  lay_out_temporaries(binding_.op().variants[variant]);
  commands_ = variants_[variant];
  for (Command& command : commands_) {
    if (command.step->kind == StepKind::Launch) {
      resolve_launch(command);
    } else {
      resolve_transfer(command);
    }
  }
  generation_ = binding_.generation();
}

inline void Plan::lay_out_temporaries(const Variant& variant) {
  temporaries_.clear();
  int64_t total = 0;
  for (const uint32_t expr : variant.temporaries) {
    const int64_t bytes = binding_.integer(expr);
    if (bytes < 0 || bytes > kMaxWorkspace - total) {
      binding_.refuse("a temporary of ", bytes, " bytes cannot be allocated");
    }
    const size_t index = temporaries_.size();
    temporary_bytes_[index] = bytes;
    temporaries_.push_back({static_cast<uint32_t>(first_temporary(binding_.op()) + index), total});
    total += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }
  workspace_bytes_ = total;
}

void Plan::resolve_transfer(Command& command) const {
  const Step& step = *command.step;
  const int64_t bytes = binding_.integer(step.bytes);
  command.bytes = bytes;
  if (bytes == 0) return;
  const size_t tensors = first_temporary(binding_.op());
  const auto checked = [&](const Pointer& pointer) {
    const Place at = place(pointer);
    const int64_t room =
        at.buffer < tensors ? binding_.extent(at.buffer) : temporary_bytes_[at.buffer - tensors];
    // The driver would reject a fill that is not in whole patterns, after earlier steps have run.
    const int64_t both = bytes | at.offset;
    if (both < 0 || (both & (step.pattern_bytes - 1)) != 0 || at.offset > room - bytes) {
      binding_.refuse(step_name(step), " does not fit in ", buffer_name(binding_.op(), at.buffer));
    }
    return at;
  };
  command.target = checked(step.target);
  if (step.kind == StepKind::Copy) command.source = checked(step.source);
}

inline Plan::Launch& Plan::choose(Command& command) const {
  const Launch* too_large = nullptr;
  for (Launch& launch : command.launches) {
    if (!binding_.holds(launch.alternative->guard)) continue;
    const int64_t shared = binding_.integer(launch.alternative->shared_bytes);
    if (shared >= 0 && shared <= launch.function.max_shared_bytes) {
      launch.config.sharedMemBytes = narrow(shared);
      return launch;
    }
    too_large = &launch;
  }
  refuse_choice(command, too_large);
}

void Plan::refuse_choice(const Command& command, const Launch* too_large) const {
  const std::string name = step_name(*command.step);
  if (too_large != nullptr) {
    fail(KS_UNSUPPORTED, binding_.op().name, ": ", name, " needs ",
         binding_.integer(too_large->alternative->shared_bytes), " bytes of shared memory, and ",
         device_.name, " has ", too_large->function.max_shared_bytes);
  }
  binding_.refuse(name, " has no sm_", arch_, " binary for this call",
                  command.launches.empty()
                      ? ""
                      : "; the most general one needs " +
                            expr_text(binding_.op(), command.launches.back().alternative->guard));
}

void Plan::resolve_block(const Step& step, Launch& launch) const {
  const Alternative& alternative = *launch.alternative;
  const Extents block = extents_of(binding_, alternative.block);
  const Extents cluster = extents_of(binding_, alternative.cluster);
  if (volume(block, kMaxThreads) > launch.function.max_threads) {
    binding_.refuse(step_name(step), " has a block of ", block[0], " x ", block[1], " x ", block[2],
                    " threads, and its kernel allows 1 to ", launch.function.max_threads);
  }
  const int64_t clustered = volume(cluster, kMaxCluster);
  if (clustered > kMaxCluster) binding_.refuse(step_name(step), kBadCluster);
  launch.cluster = cluster;
  CUlaunchConfig& config = launch.config;
  config.blockDimX = narrow(block[0]);
  config.blockDimY = narrow(block[1]);
  config.blockDimZ = narrow(block[2]);
  config.attrs = launch.attributes.data();
  config.numAttrs = 0;
  const auto attribute = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    launch.attributes[config.numAttrs].id = id;
    return launch.attributes[config.numAttrs++].value;
  };
  if (alternative.cooperative) attribute(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  if (alternative.pdl) {
    attribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  }
  if (clustered > 1) {
    attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {
        narrow(cluster[0]), narrow(cluster[1]), narrow(cluster[2])};
    attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE)
        .clusterSchedulingPolicyPreference = CU_CLUSTER_SCHEDULING_POLICY_SPREAD;
  }
}

void Plan::resolve_map(MapParam& param) const {
  const auto resolve = [&](uint32_t expr) { return binding_.integer(expr); };
  param.encoded_for = 0;
  param.base = place(param.map->base);
  std::ranges::transform(param.map->sizes, param.sizes.begin(), resolve);
  std::ranges::transform(param.map->strides, param.strides.begin(), resolve);
}

[[gnu::always_inline]] inline void Plan::resolve_param(const Step& step, Launch& launch,
                                                       Slot slot) const {
  const Param& param = *slot.param;
  if (param.kind == ParamKind::TensorMap) {
    resolve_map(launch.maps[slot.index]);
  } else if (param.kind == ParamKind::Pointer) {
    launch.pointers[slot.index].place = place({param.index, param.value});
  } else {
    const Value value = binding_.value(param.value);
    const std::optional<uint64_t> packed = pack_number(param.kind, param.bytes, value);
    if (!packed) {
      binding_.refuse(step_name(step), " would get ", param.name, " = ",
                      param.kind == ParamKind::Float ? cat(value.real()) : cat(value.bits),
                      ", which does not fit its ", param.bytes * 8, "-bit parameter");
    }
    launch.words[slot.index] = *packed;
  }
}

inline void Plan::resolve_launch(Command& command) const {
  const Step& step = *command.step;
  Launch& launch = choose(command);
  const Extents grid = extents_of(binding_, launch.alternative->grid);
  command.chosen = nullptr;
  command.node_outdated = true;
  if (grid[0] == 0 || grid[1] == 0 || grid[2] == 0) return;
  if (launch.block_varies || !launch.constants_resolved) resolve_block(step, launch);
  for (size_t axis = 0; axis < 3; ++axis) {
    if (grid[axis] < 0 || grid[axis] > kMaxGrid[axis]) {
      binding_.refuse(step_name(step), " has grid ", "xyz"[axis], " = ", grid[axis],
                      ", and CUDA allows 0 to ", kMaxGrid[axis]);
    }
    if (launch.cluster[axis] > 1 && grid[axis] % launch.cluster[axis] != 0) {
      binding_.refuse(step_name(step), kBadCluster);
    }
  }
  launch.config.gridDimX = narrow(grid[0]);
  launch.config.gridDimY = narrow(grid[1]);
  launch.config.gridDimZ = narrow(grid[2]);
  if (!launch.constants_resolved) [[unlikely]] {
    for (const Slot& slot : launch.constant) resolve_param(step, launch, slot);
    launch.constants_resolved = true;
  }
  for (const Slot& slot : launch.varying) resolve_param(step, launch, slot);
  command.chosen = &launch;
}

bool Plan::encode(const Step& step, MapParam& param) const {
  const CUdeviceptr base = address(param.base);
  if (base == param.encoded_for && base != 0) return false;
  const TensorMap& map = *param.map;
  param.encoded_for = 0;
  const CUresult result = device_.driver->cuTensorMapEncodeTiled(
      &param.encoded, static_cast<CUtensorMapDataType>(map.dtype), map.sizes.size(),
      std::bit_cast<void*>(base), param.sizes.data(), param.strides.data(), map.box.data(),
      map.element_strides.data(), static_cast<CUtensorMapInterleave>(map.interleave),
      static_cast<CUtensorMapSwizzle>(map.swizzle),
      static_cast<CUtensorMapL2promotion>(map.l2_promotion),
      static_cast<CUtensorMapFloatOOBfill>(map.oob_fill));
  if (result != CUDA_SUCCESS) {
    binding_.refuse(step_name(step), " cannot describe ",
                    buffer_name(binding_.op(), param.base.buffer),
                    " to TMA, which needs an address and strides that are multiples of 16 bytes"
                    " and no empty dimension");
  }
  param.encoded_for = base;
  return true;
}

CUresult Plan::transfer(const Command& command, CUstream stream) const {
  const Driver& driver = *device_.driver;
  const Step& step = *command.step;
  const CUdeviceptr to = address(command.target);
  if (step.kind == StepKind::Copy) {
    return driver.cuMemcpyDtoDAsync(to, address(command.source), command.bytes, stream);
  }
  switch (step.pattern_bytes) {
    case 1: return driver.cuMemsetD8Async(to, step.pattern, command.bytes, stream);
    case 2: return driver.cuMemsetD16Async(to, step.pattern, command.bytes / 2, stream);
    default: return driver.cuMemsetD32Async(to, step.pattern, command.bytes / 4, stream);
  }
}

// False, with nothing enqueued, where the commands have to be launched one by one.
bool Plan::launch_graph(std::span<Command> commands, CUstream stream) {
  Graph& graph = *commands.front().graph;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  // That handle names another stream on each thread.
  if (!suits(stream) || stream == CU_STREAM_PER_THREAD ||
      device_.driver->cuStreamIsCapturing(stream, &capture) != CUDA_SUCCESS ||
      capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    return false;
  }
  for (size_t i = 0; i < graph.size(); ++i) {
    Command& command = commands[i];
    if (!command.node_outdated) continue;
    Launch* launch = command.chosen;
    if (launch == nullptr ||
        !graph.update(i, {launch->function.handle, launch->config, launch->params.data()})) {
      return false;
    }
    command.node_outdated = false;
  }
  graph_stream_ = stream;
  if (const CUresult result = graph.launch(stream); result != CUDA_SUCCESS) {
    device_.driver->raise(result, cat("running ", graph.size(), " launches, starting with ",
                                      step_name(*commands.front().step)));
  }
  return true;
}

void Plan::enqueue(CUdeviceptr workspace, CUdeviceptr random_state, CUstream stream) {
  addresses_.back() = random_state;
  for (const Place& temporary : temporaries_) {
    addresses_[temporary.buffer] = workspace + temporary.offset;
  }
  // Every descriptor is encoded before the first step runs, since encoding can refuse.
  for (Command& command : commands_) {
    Launch* launch = command.chosen;
    if (launch == nullptr) continue;
    for (const PointerParam& pointer : launch->pointers) {
      const CUdeviceptr at = address(pointer.place);
      command.node_outdated |= std::exchange(*pointer.word, at) != at;
    }
    for (MapParam& map : launch->maps) command.node_outdated |= encode(*command.step, map);
    for (const Member& member : launch->members) std::memcpy(member.to, member.from, member.bytes);
  }
  const Driver& driver = *device_.driver;
  for (size_t i = 0; i < commands_.size(); ++i) {
    const Command& command = commands_[i];
    CUresult result = CUDA_SUCCESS;
    if (command.graph && launch_graph(commands_.subspan(i), stream)) {
      i += command.graph->size() - 1;
    } else if (Launch* launch = command.chosen) {
      launch->config.hStream = stream;
      result = driver.cuLaunchKernelEx(&launch->config, launch->function.handle,
                                       launch->params.data(), nullptr);
    } else if (command.bytes != 0) {
      result = transfer(command, stream);
    }
    if (result != CUDA_SUCCESS) driver.raise(result, "running " + step_name(*command.step));
  }
}

}  // namespace kernship::core
