// A signal handler that looks at the sender, which one in Python cannot. _system/signals.py calls this through ctypes.
#include <signal.h>
#include <unistd.h>

namespace torchshare::signals {
namespace {

volatile pid_t obeyed;

void handle(int, siginfo_t* info, void*) {
  if (info->si_pid == obeyed) _exit(0);
}

}  // namespace

// From now on, the signal ends this process if `sender` sends it, and does nothing otherwise.
extern "C" __attribute__((visibility("default"))) void torchshare_obey_only(int number, pid_t sender) {
  obeyed = sender;
  struct sigaction action = {};
  action.sa_sigaction = handle;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(number, &action, nullptr);
}

}  // namespace torchshare::signals
