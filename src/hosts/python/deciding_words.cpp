// An address stands for an object only while something keeps that object alive. A guard holds its
// constants, hears of the end of a dict or a class, and sees a weak reference being cleared.
#include "hosts/python/deciding_words.hpp"

#include "hosts/python/constants.hpp"
#include "hosts/python/interpreter.hpp"

namespace kernship::core {
namespace {

// A cell's contents, a weak reference's object or a list's length.
const void* first_field(PyObject* object) { return object + 1; }

// The length of a list, and where its items are.
Words list_words(PyObject* list) {
  if (Py_SIZE(list) == 0) return {first_field(list)};
  return {first_field(list), static_cast<const void*>(&reinterpret_cast<ListLayout*>(list)->items)};
}

// Every field of `owner` that points to `value`, since one of them is the field that was read.
Words fields_with(PyObject* owner, PyObject* value) {
  const size_t bytes = reinterpret_cast<TypeLayout*>(Py_TYPE(owner))->basic_size;
  const std::span fields(reinterpret_cast<PyObject**>(owner), bytes / sizeof(PyObject*));
  Words words;
  for (PyObject*& field : fields) {
    if (field == value) words.push_back(static_cast<const void*>(&field));
  }
  return words;
}

// The words that say which object a step fetches.
Words fetching_words(const GuardStep& step, PyObject* parent, PyObject* value) {
  if (step.fetch == Fetch::Cell) return {first_field(parent)};
  if (step.fetch == Fetch::Field || step.fetch == Fetch::Bases) return fields_with(parent, value);
  if (step.fetch != Fetch::Index || !PyList_Check(parent)) return {};
  Words words = list_words(parent);
  words.push_back(
      static_cast<const void*>(reinterpret_cast<ListLayout*>(parent)->items + step.number));
  return words;
}

Words item_words(const GuardStep& step, PyObject* list) {
  Words words = list_words(list);
  PyObject** items = reinterpret_cast<ListLayout*>(list)->items;
  for (size_t i = 0; i < step.items.size(); ++i) {
    if (step.items[i] == Py_Ellipsis) continue;
    if (step.items[i] != items[i]) return {};
    words.push_back(static_cast<const void*>(items + i));
  }
  return words;
}

// The size of a set, and the entries that have the `expected` members, which lie in that order.
Words member_words(PyObject* set, PyObject* expected) {
  auto& layout = *reinterpret_cast<SetLayout*>(set);
  if (layout.used != PyTuple_Size(expected)) return {};
  if (layout.used == 0) return {&layout.used};
  Words words{&layout.used, &layout.mask, static_cast<const void*>(&layout.entries)};
  Py_ssize_t found = 0;
  for (SetLayout::Entry& entry : std::span(layout.entries, layout.mask + 1)) {
    if (found == layout.used) break;
    PyObject* member = PyTuple_GetItem(expected, found);
    PyObject* reference = reference_in(member);
    if (entry.member != (reference == nullptr ? member : referent(reference))) continue;
    words.push_back(static_cast<const void*>(&entry.member));
    if (reference != nullptr) words.push_back(first_field(reference));
    ++found;
  }
  return found == layout.used ? words : Words();
}

}  // namespace

Words deciding_words(const GuardStep& step, PyObject* parent, PyObject* value) {
  if (value == nullptr) return {};
  switch (step.fetch) {
    case Fetch::Class: return {static_cast<const void*>(&parent->ob_type)};
    case Fetch::Dict: {
      const void* place = static_cast<const void*>(_PyObject_GetDictPtr(parent));
      return place == nullptr ? Words() : Words{place};
    }
    case Fetch::Weak: return {first_field(step.key.ptr())};
    case Fetch::Self:
      return step.check == Check::Items && PyList_Check(parent) ? item_words(step, parent)
                                                                : Words();
    case Fetch::Members:
      return step.check == Check::Is ? member_words(parent, step.expected.ptr()) : Words();
    default: break;
  }
  Words words = fetching_words(step, parent, value);
  if (words.empty()) return {};
  switch (step.check) {
    case Check::Present:
    case Check::IsStep: return words;
    case Check::Equal:
    case Check::Is: return value == step.expected.ptr() ? words : Words();
    case Check::IsWeak: words.push_back(first_field(step.expected.ptr())); return words;
    case Check::Type: words.push_back(static_cast<const void*>(&value->ob_type)); return words;
    default: return {};
  }
}

}  // namespace kernship::core
