#include "hosts/python/guard.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "hosts/python/constants.hpp"
#include "hosts/python/deciding_words.hpp"
#include "hosts/python/interpreter.hpp"

namespace kernship::core {
namespace {

constexpr size_t kMaxPasses = 1024;

PyObject* class_of(PyObject* value) { return reinterpret_cast<PyObject*>(Py_TYPE(value)); }

uintptr_t word_at(const void* address) {
  uintptr_t word = 0;
  std::memcpy(&word, address, sizeof(word));
  return word;
}

// The item of a list or tuple. Null if there is none.
PyObject* item_at(PyObject* sequence, size_t index) {
  const bool list = PyList_Check(sequence);
  if (!(list || PyTuple_Check(sequence)) || std::cmp_greater_equal(index, Py_SIZE(sequence))) {
    return nullptr;
  }
  return (list ? PyList_GetItem : PyTuple_GetItem)(sequence, static_cast<Py_ssize_t>(index));
}

bool has_items(PyObject* sequence, const std::vector<PyObject*>& items) {
  const bool list = PyList_Check(sequence);
  if (!(list || PyTuple_Check(sequence)) || std::cmp_not_equal(Py_SIZE(sequence), items.size())) {
    return false;
  }
  if (list &&
      std::equal(items.begin(), items.end(), reinterpret_cast<ListLayout*>(sequence)->items)) {
    return true;
  }
  for (size_t i = 0; i < items.size(); ++i) {
    if (items[i] != Py_Ellipsis && !same_value(items[i], item_at(sequence, i), true)) return false;
  }
  return true;
}

bool has_keys(PyObject* dict, const std::vector<PyObject*>& keys) {
  if (!PyDict_Check(dict) || std::cmp_not_equal(PyDict_Size(dict), keys.size())) return false;
  Py_ssize_t position = 0;
  return std::ranges::all_of(keys, [&](PyObject* ours) {
    PyObject* theirs = nullptr;
    return PyDict_Next(dict, &position, &theirs, nullptr) != 0 && same_value(ours, theirs, false);
  });
}

size_t count_among(PyObject* dict, PyObject* names) {
  size_t count = 0;
  Py_ssize_t position = 0;
  for (PyObject* key = nullptr; PyDict_Next(dict, &position, &key, nullptr) != 0;) {
    count += PyUnicode_CheckExact(key) && PySet_Contains(names, key) == 1 ? 1 : 0;
  }
  return count;
}

// These exceptions mean that there is no value. Any other, such as a timeout, goes to the caller.
nb::object unless_raised(PyObject* result) {
  if (result == nullptr && PyErr_Occurred() != nullptr) {
    const std::array absences{PyExc_AttributeError, PyExc_LookupError, PyExc_RuntimeError,
                              PyExc_TypeError, PyExc_ValueError};
    if (std::ranges::none_of(absences, PyErr_ExceptionMatches)) throw nb::python_error();
    PyErr_Clear();
  }
  return nb::steal(result);
}

nb::object item_of(PyObject* dict, nb::handle key) {
  return key.is_valid() ? unless_raised(Py_XNewRef(PyDict_GetItemWithError(dict, key.ptr())))
                        : nb::object();
}

// Reading these as attributes would run the program's audit hooks, which are Python code.
PyObject* part_of(PyObject* function, size_t position) {
  static constexpr std::array kGetters{PyFunction_GetCode, PyFunction_GetDefaults,
                                       PyFunction_GetKwDefaults, PyFunction_GetGlobals,
                                       PyFunction_GetClosure};
  PyObject* part = kGetters.at(position)(function);
  return part == nullptr && PyErr_Occurred() == nullptr ? Py_None : part;
}

// Adds the lists and dicts in `value`. A call's form has matched, so none contains itself.
void collect_containers(PyObject* value, std::vector<PyObject*>& found) {
  const bool is_dict = PyDict_CheckExact(value);
  if (is_dict || PyList_CheckExact(value)) found.push_back(value);
  if (is_dict) {
    Py_ssize_t position = 0;
    for (PyObject* item = nullptr; PyDict_Next(value, &position, nullptr, &item) != 0;) {
      collect_containers(item, found);
    }
  } else if (PyList_CheckExact(value) || PyTuple_Check(value)) {
    for (size_t i = 0; PyObject* item = item_at(value, i); ++i) collect_containers(item, found);
  }
}

bool are_apart(std::span<PyObject* const> arguments, const std::unordered_set<PyObject*>& others) {
  thread_local std::vector<PyObject*> found;
  found.clear();
  for (PyObject* argument : arguments) collect_containers(argument, found);
  std::ranges::sort(found);
  return std::ranges::adjacent_find(found) == found.end() &&
         std::ranges::none_of(found, [&](PyObject* one) { return others.contains(one); });
}

int64_t call_directly(const GuardStep& step) { return std::bit_cast<int64_t (*)()>(step.number)(); }

bool is_probe(const GuardStep& step) {
  return step.fetch == Fetch::Call && step.polled && !step.has_children && !step.distinct &&
         step.check != Check::IsStep;
}

}  // namespace

Guard::Guard(std::vector<GuardStep> steps, std::vector<nb::object> classes, bool apart,
             std::vector<size_t> wanted)
    : steps_(std::move(steps)),
      classes_(std::move(classes)),
      apart_(apart),
      needs_distinct_(apart),
      wanted_(std::move(wanted)) {
  for (const size_t position : wanted_) steps_.at(position).has_children = true;
  std::unordered_set<PyObject*> name_sets;
  for (GuardStep& step : steps_) {
    if (step.parent >= 0) steps_.at(step.parent).has_children = true;
    if (step.fetch == Fetch::Argument || step.fetch == Fetch::Tensor ||
        step.fetch == Fetch::Index || step.fetch == Fetch::Part || step.fetch == Fetch::Direct) {
      step.number = nb::cast<size_t>(step.key);
    }
    needs_distinct_ |= step.check == Check::Other;
    if (step.fetch == Fetch::Argument) positions_.push_back(step.number);
    if (step.check == Check::IsStep) steps_.at(nb::cast<size_t>(step.expected)).has_children = true;
    if (step.check == Check::Keys || step.check == Check::Items || step.check == Check::Count) {
      for (const nb::handle item : nb::cast<nb::tuple>(step.expected))
        step.items.push_back(item.ptr());
    }
    if (step.check == Check::Count && name_sets.insert(step.items.at(0)).second) {
      watch_names(step.items[0]);
    }
  }
  for (uint32_t i = 0; i < steps_.size(); ++i) {
    if (is_probe(steps_[i])) probes_.push_back(i);
  }
}

size_t Guard::num_polled() const { return std::ranges::count(steps_, true, &GuardStep::polled); }

bool Guard::holds(std::span<PyObject* const> arguments, std::span<PyObject* const> tensors,
                  FoundObjects& found) {
  if (first_failure(arguments, tensors, found) >= 0) return false;
  ++hits_;
  return true;
}

int64_t Guard::first_failure(std::span<PyObject* const> arguments,
                             std::span<PyObject* const> tensors, FoundObjects& found) {
  const Given given{arguments, tensors, found};
  if (!has_classes(given)) return static_cast<int64_t>(steps_.size());
  size_t slot = 0;
  for (const size_t position : positions_) {
    slot =
        slot * 31 + (position < arguments.size() ? std::bit_cast<size_t>(arguments[position]) : 0);
  }
  if (latest_.second == nullptr || latest_.first != slot) {
    const auto known = passes_.find(slot);
    latest_ = {slot, known == passes_.end() ? nullptr : known->second.get()};
  }
  Pass* pass = latest_.second;
  if (pass == nullptr || !is_current(*pass, given)) return full_pass(given, slot);
  return last_checks(*pass, given);
}

int64_t Guard::last_checks(const Pass& pass, const Given& given) const {
  if (pass.failed >= 0) return pass.failed;
  if (apart_ && !are_apart(given.arguments, pass.distinct)) {
    return static_cast<int64_t>(steps_.size()) + 1;
  }
  if (!pass.found.empty()) given.found.add(pass.found);
  return probes_.empty() ? -1 : failed_probe(pass, given);
}

bool Guard::has_classes(const Given& given) const {
  return std::ranges::equal(given.tensors, classes_, {}, class_of, &nb::handle::ptr);
}

// Hashing a key may run Python code, and so let other threads in. Hence the pass owns its values
// while it runs, and takes each dict's version before it reads the dict.
int64_t Guard::full_pass(const Given& given, size_t slot) {
  ++full_passes_;
  auto pass = std::make_shared<Pass>();
  pass->changes = watched_changes;
  pass->values.resize(steps_.size());
  pass->versions.emplace_back(watch_functions(), watch_functions()->version);
  std::vector<nb::object> owned(steps_.size());
  std::unordered_set<const void*> polled;
  for (uint32_t i = 0; i < steps_.size() && pass->failed < 0; ++i) {
    const GuardStep& step = steps_[i];
    if (is_probe(step)) continue;
    PyObject* parent = step.parent < 0 ? nullptr : pass->values[step.parent];
    watch(step, parent, *pass);
    owned[i] = fetch(step, parent, given);
    PyObject* value = pass->values[i] = owned[i].ptr();
    if (value != nullptr && step.has_children && Py_REFCNT(value) == 1) pass->lasts = false;
    if (!passes(step, value, *pass) || (step.distinct && !pass->distinct.insert(value).second)) {
      pass->failed = i;
    }
    if (!step.polled) continue;
    const Words words = pass->failed < 0 ? deciding_words(step, parent, value) : Words();
    for (const void* word : words) {
      if (polled.insert(word).second) pass->polls.push_back({word, word_at(word), i});
    }
    if (words.empty()) {
      const uintptr_t answer = step.fetch == Fetch::Direct ? call_directly(step) : 0;
      pass->polls.push_back({nullptr, answer, i});
    }
  }
  if (!needs_distinct_) pass->distinct = decltype(pass->distinct)();
  for (const size_t position : wanted_) pass->found.push_back(pass->values[position]);
  latest_.second = nullptr;
  if (passes_.size() >= kMaxPasses) passes_.clear();
  passes_[slot] = pass;
  return last_checks(*pass, given);
}

void Guard::watch(const GuardStep& step, PyObject* parent, Pass& pass) {
  const bool whole = step.check == Check::Keys && step.fetch == Fetch::Self;
  const bool by_names = step.check == Check::Count;
  const bool reads_dict = whole || by_names || step.fetch == Fetch::Item;
  if (!reads_dict || !PyDict_Check(parent)) return;
  const std::shared_ptr<Watched> watched = watch_dict(parent);
  if (pass.versions.back().first != watched) pass.versions.emplace_back(watched, watched->version);
  watched->whole |= whole;
  watched->by_names |= by_names;
  if (step.fetch == Fetch::Item && PyUnicode_CheckExact(step.key.ptr()))
    watched->keys.add(step.key);
}

// No Python code runs in here, so the borrowed values stay good from one step to the next.
bool Guard::is_current(Pass& pass, const Given& given) const {
  if (!pass.lasts) return false;
  if (pass.changes != watched_changes) {
    const auto unchanged = [](const auto& seen) { return seen.first->version == seen.second; };
    if (!std::ranges::all_of(pass.versions, unchanged)) return false;
    pass.changes = watched_changes;
  }
  for (const auto& [word, expected, i] : pass.polls) {
    if (word != nullptr) {
      if (word_at(word) != expected) return false;
      continue;
    }
    const GuardStep& step = steps_[i];
    if (step.fetch == Fetch::Direct) {
      if (std::cmp_not_equal(call_directly(step), expected)) return false;
      continue;
    }
    const nb::object value =
        fetch(step, step.parent < 0 ? nullptr : pass.values[step.parent], given);
    if (step.fetch == Fetch::Tensor) pass.values[i] = value.ptr();
    if ((step.has_children || step.distinct) && value.ptr() != pass.values[i]) return false;
    if (passes(step, value.ptr(), pass) == std::cmp_equal(i, pass.failed)) return false;
  }
  return true;
}

int64_t Guard::failed_probe(const Pass& pass, const Given& given) const {
  // A probe may let in another thread, which could free both the parents and the pass.
  const Scratch<nb::object, 8> parents(probes_.size());
  for (size_t i = 0; i < probes_.size(); ++i) {
    const int32_t parent = steps_[probes_[i]].parent;
    if (parent >= 0) parents[i] = nb::borrow(pass.values[parent]);
  }
  static const Pass unused;
  for (size_t i = 0; i < probes_.size(); ++i) {
    const GuardStep& step = steps_[probes_[i]];
    if (!passes(step, fetch(step, parents[i].ptr(), given).ptr(), unused)) return probes_[i];
  }
  return -1;
}

// Null if there is no such value.
nb::object Guard::fetch(const GuardStep& step, PyObject* parent, const Given& given) {
  const auto at = [&](std::span<PyObject* const> values) {
    return nb::borrow(step.number < values.size() ? values[step.number] : nullptr);
  };
  auto* type = reinterpret_cast<PyTypeObject*>(parent);
  switch (step.fetch) {
    case Fetch::Held: return step.key;
    case Fetch::Weak: return nb::borrow(referent(step.key));
    case Fetch::Argument: return at(given.arguments);
    case Fetch::Tensor: return at(given.tensors);
    case Fetch::Self: return nb::borrow(parent);
    case Fetch::Item: return item_of(parent, with_objects(step.key));
    case Fetch::Index: return nb::borrow(item_at(parent, step.number));
    case Fetch::Cell: return unless_raised(PyCell_Get(parent));
    case Fetch::Class: return nb::borrow(class_of(parent));
    case Fetch::Dict: return unless_raised(PyObject_GenericGetDict(parent, nullptr));
    case Fetch::ClassDict: return nb::steal(PyType_Check(parent) ? PyType_GetDict(type) : nullptr);
    case Fetch::Bases:
      return nb::borrow(static_cast<PyObject*>(
          PyType_Check(parent) ? PyType_GetSlot(type, Py_tp_bases) : nullptr));
    case Fetch::Part: return unless_raised(Py_XNewRef(part_of(parent, step.number)));
    case Fetch::Members:
      return unless_raised(PyAnySet_CheckExact(parent) ? PySequence_Tuple(parent) : nullptr);
    case Fetch::Field:
    case Fetch::Call:
      return unless_raised(
          PyObject_Vectorcall(step.key.ptr(), &parent, parent == nullptr ? 0 : 1, nullptr));
    case Fetch::Direct: return checked(PyLong_FromLongLong(call_directly(step)));
  }
  return {};
}

bool Guard::passes(const GuardStep& step, PyObject* value, const Pass& pass) {
  if (value == nullptr) return step.check == Check::Absent;
  PyObject* expected = step.expected.ptr();
  switch (step.check) {
    case Check::Present: return true;
    case Check::Absent: return false;
    case Check::Equal: return same_value(expected, value, true);
    case Check::Is: return same_value(expected, value, false);
    case Check::IsWeak: return referent(expected) == value;
    case Check::IsStep: return pass.values[PyLong_AsSize_t(expected)] == value;
    case Check::Type: return class_of(value) == expected;
    case Check::Keys: return has_keys(value, step.items);
    case Check::Count:
      return PyDict_Check(value) &&
             count_among(value, step.items[0]) == PyLong_AsSize_t(step.items.at(1));
    case Check::Items: return has_items(value, step.items);
    case Check::Other: return !pass.distinct.contains(value);
  }
  return false;
}

void bind_guard(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Fetch>(module, "Fetch")
      .value("Held", Fetch::Held)
      .value("Weak", Fetch::Weak)
      .value("Argument", Fetch::Argument)
      .value("Tensor", Fetch::Tensor)
      .value("Self", Fetch::Self)
      .value("Item", Fetch::Item)
      .value("Index", Fetch::Index)
      .value("Cell", Fetch::Cell)
      .value("Class", Fetch::Class)
      .value("Dict", Fetch::Dict)
      .value("ClassDict", Fetch::ClassDict)
      .value("Bases", Fetch::Bases)
      .value("Part", Fetch::Part)
      .value("Call", Fetch::Call)
      .value("Field", Fetch::Field)
      .value("Members", Fetch::Members)
      .value("Direct", Fetch::Direct);
  nb::enum_<Check>(module, "Check")
      .value("Present", Check::Present)
      .value("Absent", Check::Absent)
      .value("Equal", Check::Equal)
      .value("Is", Check::Is)
      .value("IsWeak", Check::IsWeak)
      .value("IsStep", Check::IsStep)
      .value("Type", Check::Type)
      .value("Keys", Check::Keys)
      .value("Count", Check::Count)
      .value("Items", Check::Items)
      .value("Other", Check::Other);
  nb::class_<WeakConstant>(module, "WeakConstant").def(nb::init<nb::weakref>(), "reference"_a);
  const auto pointers = [](const nb::sequence& values) {
    std::vector<PyObject*> all;
    for (const nb::handle value : values) all.push_back(value.ptr());
    return all;
  };
  nb::class_<Guard>(module, "Guard")
      .def(
          "__init__",
          [](Guard* self, const nb::list& rows, std::vector<nb::object> classes, bool apart,
             std::vector<size_t> wanted) {
            std::vector<GuardStep> steps;
            for (const nb::handle row : rows) {
              steps.push_back({nb::cast<int32_t>(row[0]),
                               nb::cast<Fetch>(row[1]),
                               row[2],
                               nb::cast<Check>(row[3]),
                               row[4],
                               nb::cast<bool>(row[5]),
                               nb::cast<bool>(row[6]),
                               0,
                               false,
                               {}});
            }
            new (self) Guard(std::move(steps), std::move(classes), apart, std::move(wanted));
          },
          "steps"_a, "classes"_a, "apart"_a, "wanted"_a,
          "Each step is (parent, fetch, key, check, expected, polled, distinct).")
      .def(
          "check",
          [pointers](Guard& guard, const nb::sequence& arguments, const nb::sequence& tensors) {
            FoundObjects found;
            const int64_t failed =
                guard.first_failure(pointers(arguments), pointers(tensors), found);
            nb::list objects;
            for (PyObject* object : found.all()) objects.append(nb::handle(object));
            return std::pair(failed, objects);
          },
          "arguments"_a, "tensors"_a,
          "The position of the first failure or -1, and the objects found.")
      .def_prop_ro("hits", &Guard::hits)
      .def_prop_ro("full_passes", &Guard::full_passes)
      .def_prop_ro("num_polled", &Guard::num_polled);
  nb::class_<WriteLog>(module, "WriteLog")
      .def(nb::init<>())
      .def("add", &WriteLog::add, "table"_a)
      .def("take", &WriteLog::take)
      .def("close", &WriteLog::close);
}

}  // namespace kernship::core
