// What scan.cpp offers to the other files.
#pragma once

#include "reference.h"

namespace torchshare::python {

// What a scan does with the instances of a class. _channels/scan.py has the same numbers.
enum Action : long { kSkip, kReport, kOpenItems, kOpenAttributes, kMeasure, kNamed };
// Added to an action if pickling an instance runs no code of the program.
constexpr long kPlainClass = 8;

struct Survey {
  bool small_and_plain;  // The message is quick to pickle, fits a pipe, and holds only instances of plain classes.
  Owned first_tensor;    // Null if it has none.
};

// With `copies_arrays`, large NumPy arrays will go into blocks, and so do not count towards the size.
Survey survey(PyObject* root, PyObject* actions, bool copies_arrays);

}  // namespace torchshare::python
