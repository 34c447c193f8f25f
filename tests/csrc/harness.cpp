// Runs the test that the command line names.
#include "harness.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <cstring>
#include <fstream>

namespace {
long stores_left = 0;
int last_signal = SIGKILL;
}  // namespace

#ifdef TORCHSHARE_CRASH_POINTS
void torchshare::heap::crash_point() {
  if (stores_left > 0 && --stores_left == 0) raise(last_signal);
}
#endif

namespace tests {

std::string context;

std::map<std::string, Action>& all_tests() {
  static std::map<std::string, Action> tests;
  return tests;
}

void fail(const std::string& text, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: %s\n%s\n", file, line, text.c_str(), context.c_str());
  _exit(1);
}

void skip(const std::string& reason) {
  std::fputs(reason.c_str(), stderr);
  _exit(77);
}

std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

void die_before_store(long count, int signal) {
  stores_left = count;
  last_signal = signal;
}

long crash_stride() {
  const char* text = std::getenv("CRASH_STRIDE");
  return text ? std::atol(text) : 1;
}

Gate::Gate() {
  int ends[2];
  CHECK(pipe(ends) == 0);
  reader_ = Descriptor(ends[0]);
  writer_ = Descriptor(ends[1]);
}

void Gate::open(int processes) const {
  CHECK(write(writer_.get(), std::string(processes, '.').data(), processes) == processes);
}

void Gate::wait() const {
  char byte;
  CHECK(read(reader_.get(), &byte, 1) == 1);
}

Child::Child(const Action& body) : pid_(fork()) {
  if (pid_ < 0) skip("this machine allows no more processes");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const std::string error = error_of(body);
  if (!error.empty()) fail(error, __FILE__, __LINE__);
  _exit(0);
}

Child::~Child() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  finishes();
}

bool Child::stops() const {
  siginfo_t change;
  CHECK(waitid(P_PID, pid_, &change, WSTOPPED | WEXITED | WNOWAIT) == 0);
  return change.si_code == CLD_STOPPED;
}

bool Child::finishes() {
  int status;
  CHECK(waitpid(std::exchange(pid_, 0), &status, 0) > 0);
  CHECK(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
  return status == 0;
}

void Pattern::write(char* address) const {
  for (uint64_t at = 0; at < length; at += 8) {
    const uint64_t word = (seed + at) * 0x9e37'79b9'7f4a'7c15;
    at + 8 <= length ? std::memcpy(address + at, &word, 8) : std::memcpy(address + at, &word, length - at);
  }
}

bool Pattern::is_in(const Hold& hold) const {
  std::string expected(length, 0);
  write(expected.data());
  return hold.length == length && std::memcmp(hold.address, expected.data(), length) == 0;
}

Block make_block(Heap& heap, uint64_t length) {
  const Allocation allocation = heap.allocate(length);
  const Pattern pattern{allocation.hold.record.serial << 32, length};
  std::string source(length, 0);
  pattern.write(source.data());
  heap.fill(allocation, source.data());
  return {allocation.hold, pattern};
}

Ticket issue(Heap& heap, Reference target, Reference channel) {
  const Ticket ticket = heap.stage(target);
  heap.post(&ticket, 1, heap.name_of(channel));
  return ticket;
}

Letter post(Heap& heap, uint64_t length, Reference channel) {
  const Block block = make_block(heap, length);
  const Letter letter{issue(heap, block.hold.record, channel), block.pattern};
  heap.release(block.index());
  return letter;
}

Block receive(Heap& heap, const Letter& letter) { return {heap.redeem(letter.ticket), letter.pattern}; }

Stats stats_with(Heap& heap, uint64_t members) {
  for (int tries = 0; tries < 10'000 && heap.stats().members != members; ++tries) usleep(1000);
  const Stats stats = heap.stats();
  CHECK(stats.members == members);
  return stats;
}

uint64_t address_space_in_use() {
  uint64_t pages;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * page_size();
}

Limit::Limit(int resource, uint64_t value) : resource_(resource) {
  rlimit limit;
  CHECK(getrlimit(resource, &limit) == 0);
  before_ = std::exchange(limit.rlim_cur, value);
  CHECK(setrlimit(resource, &limit) == 0);
}

Limit::~Limit() {
  rlimit limit;
  getrlimit(resource_, &limit);
  limit.rlim_cur = before_;
  setrlimit(resource_, &limit);
}

}  // namespace tests

int main(int count, char** arguments) {
  CHECK(count == 2 && tests::all_tests().count(arguments[1]));
  tests::all_tests()[arguments[1]]();
}
