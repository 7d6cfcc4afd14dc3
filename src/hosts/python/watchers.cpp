#include "hosts/python/watchers.hpp"

#include <unordered_map>

#include "hosts/python/call.hpp"
#include "hosts/python/interpreter.hpp"

namespace kernship::core {
namespace {

constexpr int kLoggedFrames = 12;

int on_dict(int event, PyObject* dict, PyObject* key, PyObject* value) noexcept;
int on_function(int event, PyObject* function, PyObject* value) noexcept;

struct Watchers {
  Watchers() {
    if (dict_watcher < 0 || PyFunction_AddWatcher(on_function) < 0) throw nb::python_error();
  }

  int dict_watcher = PyDict_AddWatcher(on_dict);
  std::unordered_map<PyObject*, std::weak_ptr<Watched>> dicts;
  std::shared_ptr<Watched> functions = std::make_shared<Watched>();
  nb::set names;
  std::vector<WriteLog*> logs;
};

// Never destroyed, since dicts still change while the interpreter shuts down.
Watchers& watchers() {
  static auto* const all = new Watchers;
  return *all;
}

void count_change(Watched& watched) {
  ++watched.version;
  ++watched_changes;
}

bool matters(const Watched& watched, PyObject* key) {
  if (watched.whole || key == nullptr || !PyUnicode_CheckExact(key)) return true;
  return PySet_Contains(watched.keys.ptr(), key) != 0 ||
         (watched.by_names && PySet_Contains(watchers().names.ptr(), key) != 0);
}

// The dict is in the middle of a change, so nothing here may run Python code.
int on_dict(int event, PyObject* dict, PyObject* key, PyObject* value) noexcept {
  try {
    Watchers& all = watchers();
    if (const auto found = all.dicts.find(dict); found != all.dicts.end()) {
      const std::shared_ptr<Watched> watched = found->second.lock();
      if (watched && matters(*watched, key)) count_change(*watched);
      if (!watched || event == kDictDeallocated) all.dicts.erase(found);
    }
    for (WriteLog* log : all.logs) log->record(event, dict, key, value);
    return 0;
  } catch (const std::exception&) {
    PyErr_NoMemory();
    return -1;
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): `watchers` is constructed by now.
int on_function(int event, PyObject* /*function*/, PyObject* /*value*/) noexcept {
  if (event > kFunctionDestroyed) count_change(*watchers().functions);
  return 0;
}

void start_watching(PyObject* dict) {
  if (PyDict_Watch(watchers().dict_watcher, dict) != 0) throw nb::python_error();
}

nb::list innermost_lines() {
  nb::list lines;
  nb::object current = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (int depth = 0; depth < kLoggedFrames && current.is_valid(); ++depth) {
    auto* frame = reinterpret_cast<PyFrameObject*>(current.ptr());
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    lines.append(nb::make_tuple(code, PyFrame_GetLineNumber(frame)));
    current = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return lines;
}

}  // namespace

std::shared_ptr<Watched> watch_dict(PyObject* dict) {
  if (std::shared_ptr<Watched> known = watchers().dicts[dict].lock()) return known;
  start_watching(dict);
  auto watched = std::make_shared<Watched>();
  watchers().dicts[dict] = watched;
  return watched;
}

std::shared_ptr<Watched> watch_functions() { return watchers().functions; }

void watch_names(nb::handle names) {
  for (const nb::handle name : names) watchers().names.add(name);
}

WriteLog::WriteLog() : open_(watchers().logs) { open_.push_back(this); }

void WriteLog::add(const nb::dict& dict) {
  start_watching(dict.ptr());
  dicts_.insert(dict.ptr());
}

void WriteLog::record(int event, PyObject* dict, PyObject* key, PyObject* value) {
  if (!dicts_.contains(dict)) return;
  if (event == kDictDeallocated) {
    dicts_.erase(dict);
    return;
  }
  // When an empty dict is filled from another, the key is that other dict.
  const nb::handle which = key == nullptr || PyDict_Check(key) ? Py_None : key;
  const bool own = std::this_thread::get_id() == thread_;
  entries_.append(nb::make_tuple(reinterpret_cast<uintptr_t>(dict), which,
                                 nb::handle(value == nullptr ? Py_NotImplemented : value),
                                 own ? nb::object(innermost_lines()) : nb::none()));
}

}  // namespace kernship::core
