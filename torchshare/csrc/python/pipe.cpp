// Writing a queue's message from the calling thread. It is one call, so that no KeyboardInterrupt can
// come between taking the queue's lock and giving it back.
#include "module.h"
// Python.h comes first.
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>

namespace torchshare::python {
namespace {

// Whether a write of that size cannot block, given that no other can come first.
bool has_room(int pipe, Py_ssize_t size) {
  if (size <= PIPE_BUF) {
    pollfd wanted{pipe, POLLOUT, 0};
    return poll(&wanted, 1, 0) == 1 && wanted.revents == POLLOUT;
  }
  int unread;
  return ioctl(pipe, FIONREAD, &unread) == 0 && unread == 0 && size <= fcntl(pipe, F_GETPIPE_SZ);
}

bool write_all(int pipe, const char* data, Py_ssize_t size) {
  for (Py_ssize_t done = 0; done < size;) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(pipe, data + done, size - done));
    if (count < 0) return false;  // nobody reads the pipe any more, or the descriptor is closed
    done += count;
  }
  return true;
}

PyObject *acquire_name, *release_name;

PyObject* write_now(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "write_now() takes a lock, a descriptor and bytes");
  PyObject* lock = arguments[0];
  const int pipe = PyLong_AsLong(arguments[1]);
  char* data;
  Py_ssize_t size;
  if (PyErr_Occurred() || PyBytes_AsStringAndSize(arguments[2], &data, &size) < 0) return nullptr;

  PyObject* taken = PyObject_CallMethodObjArgs(lock, acquire_name, Py_False, nullptr);
  if (taken != Py_True) return taken;
  Py_DECREF(taken);
  const bool written = has_room(pipe, size) && write_all(pipe, data, size);
  PyObject* released = PyObject_CallMethodObjArgs(lock, release_name, nullptr);
  if (!released) return nullptr;
  Py_DECREF(released);
  return PyBool_FromLong(written);
}

PyMethodDef pipe_functions[] = {method("write_now", write_now, METH_FASTCALL), {}};

}  // namespace

int add_pipe(PyObject* module) {
  const bool named = (acquire_name = PyUnicode_InternFromString("acquire")) &&
                     (release_name = PyUnicode_InternFromString("release"));
  return named ? PyModule_AddFunctions(module, pipe_functions) : -1;
}

}  // namespace torchshare::python
