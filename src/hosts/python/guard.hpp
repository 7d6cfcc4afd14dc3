// Checks that the Python state which a trace read is still as it was.
//
// A guard is a list of steps. Each fetches a value, usually from an earlier step's value, and tests
// it. A full pass takes every step, and has the interpreter watch the dicts that it went through.
// Until one of those changes, a call repeats only the "polled" steps, which read what cannot be
// watched: cells, lists, slots and arguments.
//
// A guard also finds the objects that a call needs besides its arguments, such as a model's
// weights.
#pragma once

#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "hosts/python/call.hpp"
#include "hosts/python/watchers.hpp"

namespace kernship::core {

enum class Fetch : uint8_t {
  Held,       // the key itself
  Weak,       // what the key, a weak reference, refers to
  Argument,   // the call's argument at the key's position
  Tensor,     // the call's tensor at the key's position
  Self,       // the parent itself
  Item,       // of a dict
  Index,      // of a list or a tuple
  Cell,       // a closure cell's contents
  Class,      // the parent's class
  Dict,       // an object's attributes
  ClassDict,  // a class's attributes
  Bases,      // a class's bases
  Part,       // a function's code, defaults, keyword defaults, globals or closure, by position
  Call,       // key(parent), or key() if there is no parent; absent if it finds nothing
  Field,      // key(parent), which gives what a field of the parent's own C struct points to
  Members,    // a tuple of a set's members
  Direct,     // what the C++ function `int64_t ()` at the key's address returns
};

enum class Check : uint8_t {
  Present,
  Absent,
  Equal,   // to a constant of the same type
  Is,      // that object
  IsWeak,  // the object behind that weak reference
  IsStep,  // the value of the step at that position
  Type,    // of exactly that class
  Keys,    // a dict with that tuple of keys, in order
  Count,   // a dict in which so many keys are among some names: (names, count)
  Items,   // a list or tuple like that tuple, in which `...` stands for anything
  Other,   // not the value of any earlier step that is `distinct`
};

struct GuardStep {
  int32_t parent;  // the position of an earlier step, or -1
  Fetch fetch;
  nb::object key;
  Check check;
  nb::object expected;
  bool polled;
  bool distinct;  // the value is not that of any other step with this flag

  size_t number = 0;             // the key or the expected value, where that is a number
  bool has_children = false;     // a later step uses the value
  std::vector<PyObject*> items;  // the expected items, borrowed
};

// Keeps the objects that a guard has found alive for one call, whatever other threads do meanwhile.
class FoundObjects {
 public:
  FoundObjects() = default;
  FoundObjects(const FoundObjects&) = delete;
  FoundObjects& operator=(const FoundObjects&) = delete;
  ~FoundObjects() {
    for (PyObject* object : objects_) Py_DECREF(object);
  }

  void add(std::span<PyObject* const> objects) {
    objects_.insert(objects_.end(), objects.begin(), objects.end());
    for (PyObject* object : objects) Py_INCREF(object);
  }
  [[nodiscard]] std::span<PyObject* const> all() const { return objects_; }

 private:
  std::vector<PyObject*> objects_;
};

class Guard {
 public:
  // `classes` has the class of each of a call's tensors.
  // With `apart`, no list or dict among the arguments may be there twice, or be a step's value.
  // `wanted` has the positions of the `distinct` steps whose values a call needs.
  Guard(std::vector<GuardStep> steps, std::vector<nb::object> classes, bool apart,
        std::vector<size_t> wanted);

  // If so, `found` has the wanted values.
  bool holds(std::span<PyObject* const> arguments, std::span<PyObject* const> tensors,
             FoundObjects& found);
  // The position of the first step that fails, or -1. After the steps come the classes, and
  // then the arguments' lists and dicts.
  int64_t first_failure(std::span<PyObject* const> arguments, std::span<PyObject* const> tensors,
                        FoundObjects& found);

  [[nodiscard]] uint64_t hits() const { return hits_; }  // how often `holds` has been true
  [[nodiscard]] uint64_t full_passes() const { return full_passes_; }
  [[nodiscard]] size_t num_polled() const;

 private:
  struct Given {
    std::span<PyObject* const> arguments;
    std::span<PyObject* const> tensors;
    FoundObjects& found;
  };

  // A polled step. Where some words of memory decide it, there is a poll for each of them instead.
  struct Poll {
    const void* word;
    uintptr_t expected;
    uint32_t step;
  };

  // What a full pass found. Its pointers are borrowed, and good while nothing has changed.
  struct Pass {
    std::vector<PyObject*> values;
    std::vector<PyObject*> found;  // the wanted ones among them
    std::vector<Poll> polls;
    std::vector<std::pair<std::shared_ptr<Watched>, uint64_t>> versions;
    std::unordered_set<PyObject*> distinct;  // empty unless every call needs it
    uint64_t changes = 0;
    int64_t failed = -1;
    bool lasts = true;  // false if a value lived only as long as the pass
  };

  [[nodiscard]] bool has_classes(const Given& given) const;
  int64_t full_pass(const Given& given, size_t slot);
  [[nodiscard]] bool is_current(Pass& pass, const Given& given) const;
  [[nodiscard]] int64_t last_checks(const Pass& pass, const Given& given) const;
  [[nodiscard]] int64_t failed_probe(const Pass& pass, const Given& given) const;
  static void watch(const GuardStep& step, PyObject* parent, Pass& pass);
  static nb::object fetch(const GuardStep& step, PyObject* parent, const Given& given);
  static bool passes(const GuardStep& step, PyObject* value, const Pass& pass);

  std::vector<GuardStep> steps_;
  std::vector<nb::object> classes_;
  bool apart_;
  bool needs_distinct_;
  std::vector<size_t> wanted_;
  // Calls whose results nothing else uses. They may run Python code, so they come last, each time.
  std::vector<uint32_t> probes_;
  std::vector<size_t> positions_;  // of the arguments that steps start from
  // By a hash of those arguments, so that objects which take turns do not evict each other.
  std::unordered_map<size_t, std::shared_ptr<Pass>> passes_;
  std::pair<size_t, Pass*> latest_{0, nullptr};
  uint64_t hits_ = 0;
  uint64_t full_passes_ = 0;
};

}  // namespace kernship::core
