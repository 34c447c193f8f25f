#include "module.h"

int torchshare::python::add_cuda(PyObject*) { return 0; }
