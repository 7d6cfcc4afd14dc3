#include "runtime/replays.hpp"

#include <algorithm>
#include <numeric>

#include "op/error.hpp"
#include "op/listing.hpp"

namespace kernship::core {
namespace {

constexpr int kMostFailures = 8;
constexpr size_t kLeastNodes = 2;      // fewer are no faster as a graph
constexpr size_t kMostCheapUsers = 4;  // of a buffer whose address may change on every call

CaptureWrapper capture_wrapper = nullptr;

template <typename Body>
bool capturing_if(bool captures, const Driver& driver, const Body& body) {
  std::optional<RelaxedCapture> relaxed;
  if (captures) relaxed.emplace(driver);
  if (captures && capture_wrapper != nullptr) return capture_wrapper(body);
  body();
  return true;
}

}  // namespace

void wrap_captures(CaptureWrapper wrapper) { capture_wrapper = wrapper; }

Sequence::Sequence(std::vector<Command> steps)
    : commands(std::move(steps)), is_long(commands.size() > kMostShortSteps) {
  for (uint32_t index = 0; index < commands.size(); ++index) {
    is_long |= commands[index].step().kind == StepKind::Product;
    for (const uint32_t buffer : commands[index].buffers()) uses.push_back({buffer, index});
  }
  std::ranges::sort(uses);
  uses.erase(std::ranges::unique(uses).begin(), uses.end());
}

std::span<const Sequence::Use> Sequence::uses_of(size_t buffer) const {
  return std::ranges::equal_range(uses, buffer, {}, &Use::buffer);
}

Replays::Replays(const Binding& binding, const Device& device)
    : binding_(binding),
      device_(device),
      failures_left_(graphs_wanted() && device.driver->has_graphs ? kMostFailures : 0),
      symbols_(binding.op().symbols.size()) {
  size_t steps = 0;
  for (const Variant& variant : binding.op().variants)
    steps = std::max(steps, variant.steps.size());
  forms_.reserve(steps);
  outdated_.reserve(steps);
  is_outdated_.resize(steps);
  by_library_.reserve(first_held(binding.op()));
  costly_.reserve(first_held(binding.op()));
}

bool Replays::may_use(CUstream stream) const {
  // That handle names another stream on each thread.
  if (sequence_ == nullptr || failures_left_ == 0 || !suits(stream) ||
      stream == CU_STREAM_PER_THREAD) {
    return false;
  }
  const Driver& driver = *device_.driver;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  // A graph runs in the context of its nodes. On a green context's stream, it would leave the
  // multiprocessors that the stream is confined to.
  CUcontext owner = nullptr;
  return driver.cuStreamIsCapturing(stream, &capture) == CUDA_SUCCESS &&
         capture == CU_STREAM_CAPTURE_STATUS_NONE &&
         driver.cuStreamGetCtx(stream, &owner) == CUDA_SUCCESS && owner == device_.context;
}

void Replays::follow(Sequence& sequence) {
  sequence_ = nullptr;
  if (sequence.commands.size() < kLeastNodes || failures_left_ == 0) return;
  forms_.clear();
  for (const Command& command : sequence.commands) {
    if (!command.fits_a_graph()) return;
    forms_.push_back(command.form());
  }
  if (forms_.size() - std::ranges::count(forms_, Command::kEmpty) < kLeastNodes) return;
  sequence_ = &sequence;
  for (size_t i = 0; i < symbols_.size(); ++i) symbols_[i] = binding_.symbol(i);
  const auto start = std::bit_cast<uint64_t>(sequence_);
  shape_ = sequence.is_long ? std::accumulate(symbols_.begin(), symbols_.end(), start, mixed)
                            : std::accumulate(forms_.begin(), forms_.end(), start, mixed);
  find_costly_buffers();
}

void Replays::find_costly_buffers() {
  by_library_.clear();
  costly_.clear();
  for (uint32_t buffer = 0; sequence_->is_long && buffer < first_held(binding_.op()); ++buffer) {
    const std::span<const Sequence::Use> uses = sequence_->uses_of(buffer);
    const bool by_library = std::ranges::any_of(uses, [&](const Sequence::Use& use) {
      return sequence_->commands[use.command].calls_library();
    });
    if (by_library) by_library_.push_back(buffer);
    if (by_library || uses.size() > kMostCheapUsers) costly_.push_back(buffer);
  }
}

// Building a graph costs as much as several plain calls. Once the cache is full, a call must also
// have come more often of late than the one whose place it takes.
bool Replays::has_earned_a_graph(uint64_t key, uint32_t sightings) {
  auto* seen = std::ranges::find(sightings_, key, &Sighting::key);
  if (seen == sightings_.end()) {
    seen = &sightings_[next_sighting_++ % sightings_.size()];
    *seen = {key, time_, 0};
  }
  const bool is_full = recordings_.size() == kMostGraphs;
  if (++seen->count < sightings + (is_full ? 1 : 0)) return false;
  const uint64_t since = std::exchange(*seen, {}).first;
  if (!is_full) return true;
  const auto oldest =
      std::ranges::min_element(recordings_, {}, [](const auto& kept) { return kept->last_used; });
  if ((*oldest)->last_used > since) return false;
  recordings_.erase(oldest);
  return true;
}

void Replays::note_state(Recording& recording, std::span<const CUdeviceptr> addresses) {
  if (std::exchange(recording.generation, binding_.generation()) != binding_.generation()) {
    recording.symbols = symbols_;
  }
  recording.addresses.assign(addresses.begin(), addresses.end());
}

Replays::Recording* Replays::record(std::span<const CUdeviceptr> addresses) {
  std::vector<Command>& commands = sequence_->commands;
  for (Command& command : commands) command.place(addresses);
  const RelaxedCapture relaxed(*device_.driver);
  auto recording = std::make_unique<Recording>(*device_.driver);
  Graph& graph = recording->graph;
  const bool captures = std::ranges::any_of(commands, &Command::calls_library);
  const bool added = capturing_if(captures, *device_.driver, [&] {
    for (Command& command : commands) {
      recording->first_nodes.push_back(graph.size());
      command.add_to(graph, addresses);
    }
  });
  if (!added) return nullptr;
  recording->first_nodes.push_back(graph.size());
  graph.instantiate();
  recording->sequence = sequence_;
  recording->forms = forms_;
  note_state(*recording, addresses);
  return recordings_.emplace_back(std::move(recording)).get();
}

bool Replays::update(Recording& recording, std::span<const CUdeviceptr> addresses) {
  std::vector<Command>& commands = sequence_->commands;
  outdated_.clear();
  if (recording.generation != binding_.generation() &&
      (recording.sequence != sequence_ || recording.symbols != symbols_)) {
    if (recording.sequence != sequence_ || recording.forms != forms_) {
      fail(KS_DRIVER_ERROR, "two calls have one hash");
    }
    outdated_.resize(commands.size());
    std::iota(outdated_.begin(), outdated_.end(), 0);
  } else if (!std::ranges::equal(recording.addresses, addresses)) {
    for (size_t buffer = 0; buffer < addresses.size(); ++buffer) {
      if (recording.addresses[buffer] == addresses[buffer]) continue;
      for (const auto& [_, user] : sequence_->uses_of(buffer)) {
        if (!is_outdated_[user]) outdated_.push_back(user);
        is_outdated_[user] = true;
      }
    }
    for (const uint32_t index : outdated_) is_outdated_[index] = false;
  }
  // Placing can refuse, so it comes before any node changes.
  bool captures = false;
  for (const uint32_t index : outdated_) {
    commands[index].place(addresses);
    captures |= commands[index].calls_library();
  }
  const bool updated = capturing_if(captures, *device_.driver, [&] {
    for (const uint32_t index : outdated_) {
      const size_t first = recording.first_nodes[index];
      commands[index].update(recording.graph, first, recording.first_nodes[index + 1] - first,
                             addresses);
    }
  });
  if (updated && (!outdated_.empty() || recording.generation != binding_.generation())) {
    note_state(recording, addresses);
  }
  return updated;
}

bool Replays::launch(std::span<const CUdeviceptr> addresses, uint64_t site, CUstream stream) {
  if (!may_use(stream)) return false;
  ++time_;
  uint64_t family = sequence_->is_long ? mixed(shape_, site) : shape_;
  // The library picks its kernels by alignment.
  for (const uint32_t buffer : by_library_) family = mixed(family, addresses[buffer] % kAlignment);
  uint64_t key = mixed(family, 0);
  for (const uint32_t buffer : costly_) key = mixed(key, addresses[buffer]);
  Recording* found = nullptr;
  for (const auto& kept : recordings_) {
    if (kept->family != family) continue;
    // Failing an exact match, the one to update is the one that has lain unused the longest.
    if (found == nullptr || kept->key == key || kept->last_used < found->last_used) {
      found = kept.get();
    }
    if (kept->key == key) break;
  }
  const auto forget = [&] {
    std::erase_if(recordings_, [&](const auto& kept) { return kept.get() == found; });
  };
  try {
    if (found == nullptr ? has_earned_a_graph(family, 2)
                         : found->key != key && has_earned_a_graph(key, 3)) {
      found = nullptr;  // which `forget` is to leave alone
      found = record(addresses);
    } else if (found != nullptr && !update(*found, addresses)) {
      return false;
    }
    if (found == nullptr) return false;
  } catch (const Failure& failure) {
    forget();
    if (failure.status() != KS_DRIVER_ERROR) throw;
    --failures_left_;
    return false;
  } catch (...) {
    forget();  // it may be half updated
    throw;
  }
  found->family = family;
  found->key = key;
  found->last_used = time_;
  stream_ = stream;
  if (const CUresult result = found->graph.launch(stream); result != CUDA_SUCCESS) {
    device_.driver->raise(result, cat("running ", found->graph.size(), " launches, starting with ",
                                      step_name(sequence_->commands.front().step())));
  }
  return true;
}

}  // namespace kernship::core
