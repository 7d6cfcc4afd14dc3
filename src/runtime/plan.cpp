#include "runtime/plan.hpp"

#include <algorithm>
#include <numeric>

#include "op/product.hpp"

namespace kernship::core {
namespace {

constexpr int64_t kMaxWorkspace = int64_t{1} << 48;

}  // namespace

Plan::Plan(const Binding& binding, const Device& device, const Modules& modules)
    : binding_(binding),
      first_temporary_(first_temporary(binding.op())),
      products_(has_products(binding.op()) ? std::make_unique<Products>(device) : nullptr),
      replays_(binding, device) {
  const OpData& op = binding.op();
  size_t temporaries = 0;
  for (const Variant& variant : op.variants) {
    temporaries = std::max(temporaries, variant.temporaries.size());
  }
  offsets_.reserve(temporaries);
  buffer_bytes_.resize(first_temporary_ + temporaries);
  addresses_.resize(buffer_bytes_.size() + 1);
  for (size_t held = first_held(op); held < first_temporary_; ++held) {
    buffer_bytes_[held] = binding.extent(held);
  }
  const Command::Setting setting{binding, device, modules, products_.get(),
                                 static_cast<uint32_t>(buffer_bytes_.size())};
  variants_.reserve(op.variants.size());
  for (const Variant& variant : op.variants) {
    std::vector<Command> commands;
    commands.reserve(variant.steps.size());
    for (const Step& step : variant.steps) commands.emplace_back(step, setting);
    variants_.emplace_back(std::move(commands));
  }
}

void Plan::hold(std::span<const uint64_t> held) {
  std::ranges::copy(held, &addresses_[first_held(binding_.op())]);
  held_hash_ = std::accumulate(held.begin(), held.end(), uint64_t{0}, mixed);
}

void Plan::rebuild() {
  generation_ = 0;
  const OpData& op = binding_.op();
  const size_t variant = binding_.variant();
  for (size_t buffer = 0; buffer < first_held(op); ++buffer) {
    buffer_bytes_[buffer] = binding_.extent(buffer);
  }
  lay_out_temporaries(op.variants[variant]);
  sequence_ = &variants_[variant];
  for (Command& command : sequence_->commands) command.resolve(buffer_bytes_);
  replays_.follow(*sequence_);
  generation_ = binding_.generation();
}

inline void Plan::lay_out_temporaries(const Variant& variant) {
  offsets_.clear();
  int64_t total = 0;
  for (const uint32_t expr : variant.temporaries) {
    const int64_t bytes = binding_.integer(expr);
    if (bytes < 0 || bytes > kMaxWorkspace - total) {
      binding_.refuse("a temporary of ", bytes, " bytes cannot be allocated");
    }
    buffer_bytes_[first_temporary_ + offsets_.size()] = bytes;
    offsets_.push_back(total);
    total += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }
  workspace_bytes_ = total;
}

void Plan::enqueue(CUdeviceptr workspace, CUdeviceptr random_state, CUstream stream) {
  addresses_.back() = random_state;
  for (size_t i = 0; i < offsets_.size(); ++i) {
    addresses_[first_temporary_ + i] = workspace + offsets_[i];
  }
  std::vector<Command>& commands = sequence_->commands;
  if (commands.size() > 1 && replays_.launch(addresses_, mixed(held_hash_, workspace), stream)) {
    return;
  }
  // Every command is placed before the first one runs, since placing can refuse.
  for (Command& command : commands) command.place(addresses_);
  for (Command& command : commands) command.enqueue(addresses_, stream);
}

}  // namespace kernship::core
