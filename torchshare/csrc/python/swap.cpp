// Exchanging the memory of two storages, on a torch that has no method for it.
#include "module.h"

namespace torchshare::python {

int add_swap(PyObject*) { return 0; }

}  // namespace torchshare::python
