// Has the interpreter report changes to dicts and functions, so that nobody has to look for them.
// Everything here is guarded by the GIL.
#pragma once

#include <memory>
#include <thread>
#include <unordered_set>
#include <vector>

#include "hosts/python/bindings.hpp"

namespace kernship::core {

// Counts the changes to one dict that matter to some guard.
struct Watched {
  uint64_t version = 0;
  bool whole = false;     // every key matters
  bool by_names = false;  // the names given to `watch_names` matter
  nb::set keys;           // further strings that matter
};

// Goes up whenever the version of any `Watched` does.
inline uint64_t watched_changes = 0;

std::shared_ptr<Watched> watch_dict(PyObject* dict);
// Counts assignments to the code and the default values of all functions.
std::shared_ptr<Watched> watch_functions();
void watch_names(nb::handle names);

// Records who writes to some dicts while the user's code is traced.
class WriteLog {
 public:
  WriteLog();
  ~WriteLog() { close(); }
  WriteLog(const WriteLog&) = delete;
  WriteLog& operator=(const WriteLog&) = delete;

  void add(const nb::dict& dict);
  void close() { std::erase(open_, this); }
  void record(int event, PyObject* dict, PyObject* key, PyObject* value);

  // The writes since the last call, each as (id of the dict, key, value, stack). The key is None if
  // the whole dict changed, and the value is NotImplemented if the key was deleted. The stack lists
  // (code, line), innermost first, and is None for a write by another thread.
  nb::list take() { return std::exchange(entries_, nb::list()); }

 private:
  std::vector<WriteLog*>& open_;  // the logs that are told of writes
  std::thread::id thread_ = std::this_thread::get_id();
  std::unordered_set<PyObject*> dicts_;
  nb::list entries_;
};

}  // namespace kernship::core
