// The gather of rows as Python functions.
#include "module.h"

namespace torchshare::python {

int add_rows(PyObject*) { return 0; }

}  // namespace torchshare::python
