// Finds the words of memory that decide a guard's step, so that a call need only compare those.
#pragma once

#include <vector>

#include "hosts/python/guard.hpp"

namespace kernship::core {

// Each may be read only while those before it are unchanged.
using Words = std::vector<const void*>;

// For a step that has just passed with this value. Empty if it has to be taken in full every time.
Words deciding_words(const GuardStep& step, PyObject* parent, PyObject* value);

}  // namespace kernship::core
