#include "runtime/plan.hpp"

#include <algorithm>
#include <limits>

#include "op/listing.hpp"
#include "runtime/params.hpp"

namespace kernship::core {
namespace {

using Extents = std::array<int64_t, 3>;

constexpr Extents kMaxGrid{std::numeric_limits<int32_t>::max(), 65535, 65535};
constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kMaxCluster = 16;
constexpr int64_t kMaxWorkspace = int64_t{1} << 48;

Extents extents_of(const Binding& binding, const Dim3& dim) {
  return {binding.integer(dim.x()), binding.integer(dim.y()), binding.integer(dim.z())};
}

// The number of items in `extents`, or `limit` + 1 if that is not between 1 and `limit`.
int64_t volume(const Extents& extents, int64_t limit) {
  const bool sane = std::ranges::all_of(extents, [&](int64_t n) { return n >= 1 && n <= limit; });
  return sane ? std::min(extents[0] * extents[1] * extents[2], limit + 1) : limit + 1;
}

std::string step_name(const Step& step) {
  return step.site.empty() ? step.name : cat(step.name, " at ", step.site);
}

}  // namespace

Plan::Plan(const Binding& binding, const Device& device, const Modules& modules)
    : binding_(binding), device_(device), modules_(modules) {
  size_t temporaries = 0;
  size_t steps = 0;
  size_t params = 0;
  size_t maps = 0;
  for (const Variant& variant : binding.op().variants) {
    size_t variant_params = 0;
    size_t variant_maps = 0;
    for (const Step& step : variant.steps) {
      size_t step_params = 0;
      size_t step_maps = 0;
      for (const Alternative& launch : step.alternatives) {
        step_params = std::max(step_params, launch.params.size());
        step_maps = std::max<size_t>(
            step_maps, std::ranges::count(launch.params, ParamKind::TensorMap, &Param::kind));
      }
      variant_params += step_params;
      variant_maps += step_maps;
    }
    temporaries = std::max(temporaries, variant.temporaries.size());
    steps = std::max(steps, variant.steps.size());
    params = std::max(params, variant_params);
    maps = std::max(maps, variant_maps);
  }
  // Elements of these lists point at each other, so none may ever grow past its reserve.
  temporaries_.reserve(temporaries);
  commands_.reserve(steps);
  words_.reserve(params);
  params_.reserve(params);
  pointers_.reserve(params);
  maps_.reserve(maps);
  addresses_.resize(first_temporary(binding.op()) + temporaries);
  extents_.resize(addresses_.size());
}

void Plan::rebuild() {
  generation_ = 0;
  commands_.clear();
  words_.clear();
  params_.clear();
  pointers_.clear();
  maps_.clear();
  const Variant& variant = binding_.variant();
  lay_out_temporaries(variant);
  for (const Step& step : variant.steps) {
    if (step.kind == StepKind::Launch) {
      add_launch(step);
    } else {
      add_transfer(step);
    }
  }
  generation_ = binding_.generation();
}

void Plan::lay_out_temporaries(const Variant& variant) {
  uint32_t buffer = 0;
  for (; buffer < first_temporary(binding_.op()); ++buffer) {
    extents_[buffer] = binding_.extent(buffer);
  }
  temporaries_.clear();
  int64_t total = 0;
  for (const uint32_t expr : variant.temporaries) {
    const int64_t bytes = binding_.integer(expr);
    if (bytes < 0 || bytes > kMaxWorkspace - total) {
      binding_.refuse("a temporary of ", bytes, " bytes cannot be allocated");
    }
    extents_[buffer] = bytes;
    temporaries_.push_back({buffer++, total});
    total += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }
  workspace_bytes_ = total;
}

void Plan::add_transfer(const Step& step) {
  const int64_t bytes = binding_.integer(step.bytes);
  if (bytes == 0) return;
  const auto checked = [&](const Pointer& pointer) {
    const Place at = place(pointer);
    if (bytes < 0 || bytes % step.pattern_bytes != 0 || at.offset < 0 ||
        at.offset > extents_[at.buffer] - bytes) {
      binding_.refuse(step_name(step), " does not fit in ", buffer_name(binding_.op(), at.buffer));
    }
    return at;
  };
  Command& command = commands_.emplace_back();
  command.step = &step;
  command.bytes = bytes;
  command.target = checked(step.target);
  if (step.kind == StepKind::Copy) command.source = checked(step.source);
}

const Alternative& Plan::choose(const Step& step) const {
  const Alternative* too_large = nullptr;
  const Alternative* last = nullptr;
  for (const Alternative& launch : step.alternatives) {
    const Function& function = modules_.functions[launch.binary];
    if (function.handle == nullptr) continue;
    last = &launch;
    if (!binding_.holds(launch.guard)) continue;
    const int64_t shared = binding_.integer(launch.shared_bytes);
    if (shared >= 0 && shared <= function.max_shared_bytes) return launch;
    too_large = &launch;
  }
  if (too_large != nullptr) {
    fail(KS_UNSUPPORTED, binding_.op().name, ": ", step_name(step), " needs ",
         binding_.integer(too_large->shared_bytes), " bytes of shared memory, and ", device_.name,
         " has ", modules_.functions[too_large->binary].max_shared_bytes);
  }
  binding_.refuse(step_name(step), " has no sm_", modules_.arch, " binary for this call",
                  last == nullptr
                      ? ""
                      : "; the most general one needs " + expr_text(binding_.op(), last->guard));
}

// Returns false for an empty grid, which launches nothing.
bool Plan::configure(Command& command, const Alternative& launch) const {
  const Step& step = *command.step;
  const Extents grid = extents_of(binding_, launch.grid);
  const Extents block = extents_of(binding_, launch.block);
  const Extents cluster = extents_of(binding_, launch.cluster);
  if (std::ranges::count(grid, 0) > 0) return false;
  const int max_threads = modules_.functions[launch.binary].max_threads;
  if (volume(block, kMaxThreads) > max_threads) {
    binding_.refuse(step_name(step), " has a block of ", block[0], " x ", block[1], " x ", block[2],
                    " threads, and its kernel allows 1 to ", max_threads);
  }
  const int64_t clustered = volume(cluster, kMaxCluster);
  for (size_t axis = 0; axis < 3; ++axis) {
    if (grid[axis] < 0 || grid[axis] > kMaxGrid[axis]) {
      binding_.refuse(step_name(step), " has grid ", "xyz"[axis], " = ", grid[axis],
                      ", and CUDA allows 0 to ", kMaxGrid[axis]);
    }
    if (clustered > 1 && (clustered > kMaxCluster || grid[axis] % cluster[axis] != 0)) {
      binding_.refuse(step_name(step),
                      " has a cluster that is too large or does not divide its grid");
    }
  }
  const auto narrow = [](int64_t n) { return static_cast<unsigned>(n); };
  CUlaunchConfig& config = command.config;
  config = {narrow(grid[0]),
            narrow(grid[1]),
            narrow(grid[2]),
            narrow(block[0]),
            narrow(block[1]),
            narrow(block[2]),
            narrow(binding_.integer(launch.shared_bytes)),
            nullptr,
            command.attributes.data(),
            0};
  const auto attribute = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    config.attrs[config.numAttrs].id = id;
    return config.attrs[config.numAttrs++].value;
  };
  if (launch.cooperative) attribute(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  if (launch.pdl) {
    attribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  }
  if (clustered > 1) {
    attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {
        narrow(cluster[0]), narrow(cluster[1]), narrow(cluster[2])};
    attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE)
        .clusterSchedulingPolicyPreference = CU_CLUSTER_SCHEDULING_POLICY_SPREAD;
  }
  return true;
}

void Plan::add_launch(const Step& step) {
  const Alternative& launch = choose(step);
  Command& command = commands_.emplace_back();
  command.step = &step;
  command.function = modules_.functions[launch.binary].handle;
  command.first_param = params_.size();
  if (!configure(command, launch)) {
    commands_.pop_back();
    return;
  }
  for (const Param& param : launch.params) add_param(step, launch, param);
}

void Plan::add_param(const Step& step, const Alternative& launch, const Param& param) {
  if (param.kind == ParamKind::TensorMap) {
    MapParam& entry = maps_.emplace_back();
    const TensorMap& map = launch.tensor_maps[param.index];
    entry.step = &step;
    entry.map = &map;
    entry.base = place(map.base);
    const auto resolve = [&](uint32_t expr) { return binding_.integer(expr); };
    std::ranges::transform(map.sizes, entry.sizes.begin(), resolve);
    std::ranges::transform(map.strides, entry.strides.begin(), resolve);
    params_.push_back(&entry.encoded);
    return;
  }
  uint64_t& word = words_.emplace_back();
  params_.push_back(&word);
  if (param.kind == ParamKind::Pointer) {
    pointers_.push_back({&word, place({param.index, param.value})});
  } else if (param.kind != ParamKind::Null) {
    const Value value = binding_.value(param.value);
    const std::optional<uint64_t> packed = pack_number(param.kind, param.bytes, value);
    if (!packed) {
      binding_.refuse(step_name(step), " would get ", param.name, " = ",
                      param.kind == ParamKind::Float ? cat(value.real()) : cat(value.bits),
                      ", which does not fit its ", param.bytes * 8, "-bit parameter");
    }
    word = *packed;
  }
}

void Plan::encode(MapParam& param) const {
  const CUdeviceptr base = address(param.base);
  if (base == param.encoded_for && base != 0) return;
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
    binding_.refuse(step_name(*param.step), " cannot describe ",
                    buffer_name(binding_.op(), param.base.buffer),
                    " to TMA, which needs an address and strides that are multiples of 16 bytes"
                    " and no empty dimension");
  }
  param.encoded_for = base;
}

void Plan::issue(Command& command, CUstream stream) {
  const Driver& driver = *device_.driver;
  const Step& step = *command.step;
  CUresult result = CUDA_SUCCESS;
  if (step.kind == StepKind::Launch) {
    command.config.hStream = stream;
    result = driver.cuLaunchKernelEx(&command.config, command.function,
                                     params_.data() + command.first_param, nullptr);
  } else if (const CUdeviceptr to = address(command.target); step.kind == StepKind::Copy) {
    result = driver.cuMemcpyDtoDAsync(to, address(command.source), command.bytes, stream);
  } else if (step.pattern_bytes == 1) {
    result = driver.cuMemsetD8Async(to, step.pattern, command.bytes, stream);
  } else if (step.pattern_bytes == 2) {
    result = driver.cuMemsetD16Async(to, step.pattern, command.bytes / 2, stream);
  } else {
    result = driver.cuMemsetD32Async(to, step.pattern, command.bytes / 4, stream);
  }
  if (result != CUDA_SUCCESS) driver.raise(result, "running " + step_name(step));
}

void Plan::enqueue(CUdeviceptr workspace, CUstream stream) {
  for (const Place& temporary : temporaries_) {
    addresses_[temporary.buffer] = workspace + temporary.offset;
  }
  for (const PointerParam& pointer : pointers_) *pointer.word = address(pointer.place);
  // Every descriptor is encoded before the first step runs, since encoding can refuse.
  for (MapParam& map : maps_) encode(map);
  for (Command& command : commands_) issue(command, stream);
}

}  // namespace kernship::core
