#include "runtime/held.hpp"

#include <algorithm>
#include <utility>

#include "op/listing.hpp"

namespace kernship::core {

HeldTensors::HeldTensors(const Binding& binding, DLDevice device)
    : binding_(binding),
      declared_(binding.op().held),
      device_(device),
      is_bound_(declared_.empty()),
      addresses_(declared_.size()) {
  all_.reserve(declared_.size());
  written_.reserve(declared_.size());
}

inline const char* HeldTensors::fault(size_t index, const DLTensor& tensor) const {
  const Held& held = declared_[index];
  const DLDataType dtype = dlpack_dtype(held.dtype_code, held.dtype_bits);
  if (std::bit_cast<uint32_t>(tensor.dtype) != std::bit_cast<uint32_t>(dtype)) {
    return "has another dtype";
  }
  if (std::cmp_not_equal(tensor.ndim, held.sizes.size()) ||
      (tensor.shape == nullptr && tensor.ndim > 0)) {
    return "has another shape";
  }
  bool same_strides = true;
  bool empty = false;
  uint64_t dense = 1;
  for (size_t dim = held.sizes.size(); dim-- > 0;) {
    const int64_t size = tensor.shape[dim];
    if (size != held.sizes[dim]) return "has another shape";
    const int64_t stride =
        tensor.strides == nullptr ? static_cast<int64_t>(dense) : tensor.strides[dim];
    same_strides &= size == 1 || stride == held.strides[dim];
    empty |= size == 0;
    dense *= size;
  }
  if (std::bit_cast<uint64_t>(tensor.device) != std::bit_cast<uint64_t>(device_)) {
    return "is on another device";
  }
  if (empty) return nullptr;
  if (!same_strides) return "has other strides";
  if (address_of(tensor) == 0) return "has no data";
  return (address_of(tensor) & (held.alignment - 1)) != 0 ? "is less aligned" : nullptr;
}

bool HeldTensors::bind(std::span<const DLTensor> tensors, bool loud) {
  bool moved = !std::exchange(is_bound_, false);
  if (tensors.size() != declared_.size()) {
    if (!loud) return false;
    fail(KS_BAD_ARGUMENT, binding_.op().name, ": expected ", declared_.size(),
         " weights and states, got ", tensors.size());
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (const char* difference = fault(i, tensors[i])) {
      if (!loud) return false;
      fail(KS_BAD_ARGUMENT, binding_.op().name, ": expected ", held_text(declared_[i]),
           ", and the given tensor ", difference);
    }
    const uint64_t address = address_of(tensors[i]);
    moved |= std::exchange(addresses_[i], address) != address;
  }
  generation_ += moved ? 1 : 0;
  is_bound_ = !moved || sort_by_address(loud);
  return is_bound_;
}

bool HeldTensors::sort_by_address(bool loud) {
  all_.clear();
  written_.clear();
  for (size_t i = 0; i < declared_.size(); ++i) {
    const int64_t bytes = binding_.extent(first_held(binding_.op()) + i);
    if (bytes > 0) all_.push_back({addresses_[i], addresses_[i] + bytes, i});
  }
  std::ranges::sort(all_, {}, &Stretch::start);
  Stretch furthest;
  for (Stretch& stretch : all_) {
    const Held& held = declared_[stretch.index];
    // Written tensors overlap nothing, so if an earlier one reaches this far, it is the furthest.
    if (stretch.start < furthest.end && (held.written || declared_[furthest.index].written)) {
      if (!loud) return false;
      fail(KS_BAD_ARGUMENT, binding_.op().name, ": ", declared_[furthest.index].name, " and ",
           held.name, " overlap in memory and one is written");
    }
    if (held.written) written_.push_back(stretch);
    if (stretch.end > furthest.end) furthest = stretch;
    stretch = {stretch.start, furthest.end, furthest.index};
  }
  return true;
}

std::optional<size_t> HeldTensors::clash(uint64_t address, int64_t bytes, bool written) const {
  const std::vector<Stretch>& sorted = written ? all_ : written_;
  const auto past = std::ranges::lower_bound(sorted, address + bytes, {}, &Stretch::start);
  if (bytes == 0 || past == sorted.begin() || std::prev(past)->end <= address) return std::nullopt;
  return std::prev(past)->index;
}

}  // namespace kernship::core
