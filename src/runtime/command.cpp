#include "runtime/command.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "op/listing.hpp"
#include "runtime/params.hpp"

namespace kernship::core {
namespace {

using Extents = std::array<int64_t, 3>;

constexpr Extents kMaxGrid{std::numeric_limits<int32_t>::max(), 65535, 65535};
constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kMaxCluster = 16;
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

}  // namespace

Command::Command(const Step& step, const Setting& setting)
    : step_(&step),
      binding_(setting.binding),
      device_(setting.device),
      arch_(setting.modules.arch),
      random_state_(setting.random_state) {
  for (const Alternative& alternative : step.alternatives) {
    const Function& function = setting.modules.functions[alternative.binary];
    if (function.handle != nullptr) launches_.push_back(prepare(alternative, function));
  }
  if (step.kind == StepKind::Product) product_ = std::make_unique<Product>(step, *setting.products);
}

Command::Launch Command::prepare(const Alternative& alternative, const Function& function) const {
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
      launch.pointers.push_back({&word, {random_state_, 0}});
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

std::vector<uint32_t> Command::buffers() const {
  std::vector<uint32_t> used;
  if (product_) used.assign(product_->buffers().begin(), product_->buffers().end());
  if (step_->kind == StepKind::Fill || step_->kind == StepKind::Copy) {
    used.push_back(step_->target.buffer());
  }
  if (step_->kind == StepKind::Copy) used.push_back(step_->source.buffer());
  for (const Launch& launch : launches_) {
    for (const Param& param : launch.alternative->params) {
      if (param.kind == ParamKind::Pointer) used.push_back(param.index);
      if (param.kind == ParamKind::RandomState) used.push_back(random_state_);
    }
    for (const MapParam& map : launch.maps) used.push_back(map.map->base.buffer());
  }
  return used;
}

void Command::resolve_transfer(std::span<const int64_t> buffer_bytes) {
  const int64_t bytes = binding_.integer(step_->bytes);
  if (bytes == 0) return;
  const auto checked = [&](const Pointer& pointer) {
    const Place at = place_of(pointer);
    // The driver would reject a fill that is not in whole patterns, after earlier steps have run.
    const int64_t both = bytes | at.offset;
    if (both < 0 || (both & (step_->pattern_bytes - 1)) != 0 ||
        at.offset > buffer_bytes[at.buffer] - bytes) {
      binding_.refuse(step_name(*step_), " does not fit in ",
                      buffer_name(binding_.op(), at.buffer));
    }
    return at;
  };
  bytes_ = bytes;
  target_ = checked(step_->target);
  if (step_->kind == StepKind::Copy) source_ = checked(step_->source);
  work_ = Work::Transfer;
}

inline Command::Launch& Command::choose() {
  const Launch* too_large = nullptr;
  for (Launch& launch : launches_) {
    if (!binding_.holds(launch.alternative->guard)) continue;
    const int64_t shared = binding_.integer(launch.alternative->shared_bytes);
    if (shared >= 0 && shared <= launch.function.max_shared_bytes) {
      launch.config.sharedMemBytes = narrow(shared);
      return launch;
    }
    too_large = &launch;
  }
  refuse_choice(too_large);
}

void Command::refuse_choice(const Launch* too_large) const {
  const std::string name = step_name(*step_);
  if (too_large != nullptr) {
    fail(KS_UNSUPPORTED, binding_.op().name, ": ", name, " needs ",
         binding_.integer(too_large->alternative->shared_bytes), " bytes of shared memory, and ",
         device_.name, " has ", too_large->function.max_shared_bytes);
  }
  binding_.refuse(name, " has no sm_", arch_, " binary for this call",
                  launches_.empty()
                      ? ""
                      : "; the most general one needs " +
                            expr_text(binding_.op(), launches_.back().alternative->guard));
}

void Command::resolve_block(Launch& launch) const {
  const Alternative& alternative = *launch.alternative;
  const Extents block = extents_of(binding_, alternative.block);
  const Extents cluster = extents_of(binding_, alternative.cluster);
  if (volume(block, kMaxThreads) > launch.function.max_threads) {
    binding_.refuse(step_name(*step_), " has a block of ", block[0], " x ", block[1], " x ",
                    block[2], " threads, and its kernel allows 1 to ", launch.function.max_threads);
  }
  const int64_t clustered = volume(cluster, kMaxCluster);
  if (clustered > kMaxCluster) binding_.refuse(step_name(*step_), kBadCluster);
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

void Command::resolve_map(MapParam& param) const {
  const auto resolve = [&](uint32_t expr) { return binding_.integer(expr); };
  param.encoded_for = 0;
  param.base = place_of(param.map->base);
  std::ranges::transform(param.map->sizes, param.sizes.begin(), resolve);
  std::ranges::transform(param.map->strides, param.strides.begin(), resolve);
}

[[gnu::always_inline]] inline void Command::resolve_param(Launch& launch, Slot slot) const {
  const Param& param = *slot.param;
  if (param.kind == ParamKind::TensorMap) {
    resolve_map(launch.maps[slot.index]);
  } else if (param.kind == ParamKind::Pointer) {
    launch.pointers[slot.index].place = place_of({param.index, param.value});
  } else {
    const Value value = binding_.value(param.value);
    const std::optional<uint64_t> packed = pack_number(param.kind, param.bytes, value);
    if (!packed) {
      binding_.refuse(step_name(*step_), " would get ", param.name, " = ",
                      param.kind == ParamKind::Float ? cat(value.real()) : cat(value.bits),
                      ", which does not fit its ", param.bytes * 8, "-bit parameter");
    }
    launch.words[slot.index] = *packed;
  }
}

inline void Command::resolve_launch(Launch& launch) {
  const Extents grid = extents_of(binding_, launch.alternative->grid);
  if (grid[0] == 0 || grid[1] == 0 || grid[2] == 0) return;
  if (launch.block_varies || !launch.constants_resolved) resolve_block(launch);
  for (size_t axis = 0; axis < 3; ++axis) {
    if (grid[axis] < 0 || grid[axis] > kMaxGrid[axis]) {
      binding_.refuse(step_name(*step_), " has grid ", "xyz"[axis], " = ", grid[axis],
                      ", and CUDA allows 0 to ", kMaxGrid[axis]);
    }
    if (launch.cluster[axis] > 1 && grid[axis] % launch.cluster[axis] != 0) {
      binding_.refuse(step_name(*step_), kBadCluster);
    }
  }
  launch.config.gridDimX = narrow(grid[0]);
  launch.config.gridDimY = narrow(grid[1]);
  launch.config.gridDimZ = narrow(grid[2]);
  if (!launch.constants_resolved) [[unlikely]] {
    for (const Slot& slot : launch.constant) resolve_param(launch, slot);
    launch.constants_resolved = true;
  }
  for (const Slot& slot : launch.varying) resolve_param(launch, slot);
  chosen_ = &launch;
  work_ = Work::Launch;
}

void Command::resolve(std::span<const int64_t> buffer_bytes) {
  work_ = Work::None;
  chosen_ = nullptr;
  if (step_->kind == StepKind::Launch) {
    resolve_launch(choose());
  } else if (product_) {
    product_->resolve(binding_, buffer_bytes);
    if (!product_->empty()) work_ = Work::Product;
  } else {
    resolve_transfer(buffer_bytes);
  }
}

void Command::encode(MapParam& param, CUdeviceptr base) const {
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
    binding_.refuse(step_name(*step_), " cannot describe ",
                    buffer_name(binding_.op(), param.base.buffer),
                    " to TMA, which needs an address and strides that are multiples of 16 bytes"
                    " and no empty dimension");
  }
  param.encoded_for = base;
}

void Command::place(std::span<const CUdeviceptr> addresses) {
  if (chosen_ == nullptr) {
    if (calls_library()) product_->prepare(addresses);
    return;
  }
  for (const PointerParam& pointer : chosen_->pointers) *pointer.word = pointer.place.in(addresses);
  for (MapParam& map : chosen_->maps) {
    const CUdeviceptr base = map.base.in(addresses);
    if (base != map.encoded_for || base == 0) encode(map, base);
  }
  for (const Member& member : chosen_->members) std::memcpy(member.to, member.from, member.bytes);
}

CUresult Command::transfer(std::span<const CUdeviceptr> addresses, CUstream stream) const {
  const Driver& driver = *device_.driver;
  const CUdeviceptr to = target_.in(addresses);
  if (step_->kind == StepKind::Copy) {
    return driver.cuMemcpyDtoDAsync(to, source_.in(addresses), bytes_, stream);
  }
  switch (step_->pattern_bytes) {
    case 1: return driver.cuMemsetD8Async(to, step_->pattern, bytes_, stream);
    case 2: return driver.cuMemsetD16Async(to, step_->pattern, bytes_ / 2, stream);
    default: return driver.cuMemsetD32Async(to, step_->pattern, bytes_ / 4, stream);
  }
}

void Command::enqueue(std::span<const CUdeviceptr> addresses, CUstream stream) {
  const Driver& driver = *device_.driver;
  CUresult result = CUDA_SUCCESS;
  if (chosen_ != nullptr) {
    chosen_->config.hStream = stream;
    result = driver.cuLaunchKernelEx(&chosen_->config, chosen_->function.handle,
                                     chosen_->params.data(), nullptr);
  } else if (work_ == Work::Transfer) {
    result = transfer(addresses, stream);
  } else if (calls_library()) {
    product_->enqueue(addresses, stream);
  }
  if (result != CUDA_SUCCESS) driver.raise(result, "running " + step_name(*step_));
}

uint32_t Command::form() const {
  auto form = static_cast<uint32_t>(work_);
  if (chosen_ == nullptr) return form;
  for (const int64_t extent : chosen_->cluster) form = form * (kMaxCluster + 1) + extent;
  return form * 4 + (chosen_->alternative->cooperative ? 2 : 0) +
         (chosen_->alternative->pdl ? 1 : 0);
}

CUgraphNodeParams Command::node(std::span<const CUdeviceptr> addresses) {
  CUgraphNodeParams node{};
  if (chosen_ != nullptr) {
    const CUlaunchConfig& c = chosen_->config;
    node.type = CU_GRAPH_NODE_TYPE_KERNEL;
    node.kernel = {chosen_->function.handle,
                   c.gridDimX,
                   c.gridDimY,
                   c.gridDimZ,
                   c.blockDimX,
                   c.blockDimY,
                   c.blockDimZ,
                   c.sharedMemBytes,
                   chosen_->params.data(),
                   nullptr,
                   nullptr,
                   nullptr};
  } else if (step_->kind == StepKind::Fill) {
    const unsigned width = step_->pattern_bytes;
    const auto pattern = static_cast<unsigned>(step_->pattern & ((uint64_t{1} << (8 * width)) - 1));
    node.type = CU_GRAPH_NODE_TYPE_MEMSET;
    node.memset = {target_.in(addresses), 0, pattern, width, bytes_ / width, 1, device_.context};
  } else {
    node.type = CU_GRAPH_NODE_TYPE_MEMCPY;
    node.memcpy.copyCtx = device_.context;
    CUDA_MEMCPY3D& copy = node.memcpy.copyParams;
    copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    copy.srcDevice = source_.in(addresses);
    copy.dstDevice = target_.in(addresses);
    copy.WidthInBytes = bytes_;
    copy.Height = copy.Depth = 1;
  }
  return node;
}

void Command::add_to(Graph& graph, std::span<const CUdeviceptr> addresses) {
  if (calls_library()) {
    graph.add_captured([&](CUstream stream) { product_->enqueue(addresses, stream); });
  } else if (work_ != Work::None) {
    CUgraphNodeParams params = node(addresses);
    const CUlaunchConfig config = chosen_ == nullptr ? CUlaunchConfig{} : chosen_->config;
    graph.add(params, {config.attrs, config.numAttrs});
  }
}

void Command::update(Graph& graph, size_t first_node, size_t nodes,
                     std::span<const CUdeviceptr> addresses) {
  if (calls_library()) {
    graph.update_captured(first_node, nodes,
                          [&](CUstream stream) { product_->enqueue(addresses, stream); });
  } else if (work_ != Work::None) {
    CUgraphNodeParams params = node(addresses);
    graph.update(first_node, params);
  }
}

}  // namespace kernship::core
