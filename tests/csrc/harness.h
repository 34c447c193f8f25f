// What the native tests share: the list of tests, child processes, and blocks whose bytes can be checked.
#pragma once

#include <signal.h>

#include <functional>
#include <map>
#include <string>

#include "heap/heap.h"

namespace tests {

using namespace torchshare::heap;
using Action = std::function<void()>;

constexpr uint64_t KiB = 1 << 10, MiB = 1 << 20;

std::map<std::string, Action>& all_tests();
// Describes what the test is doing. It is printed if the test fails.
extern std::string context;
[[noreturn]] void fail(const std::string& text, const char* file, int line);
[[noreturn]] void skip(const std::string& reason);

#define TEST(name)                                                            \
  void name();                                                                \
  const bool name##_listed = tests::all_tests().emplace(#name, name).second; \
  void name()

#define CHECK(condition) ((condition) ? void() : tests::fail(#condition, __FILE__, __LINE__))

// The text of the error that `action` throws, or an empty one.
std::string error_of(const Action& action);
inline bool mentions(const std::string& text, const char* word) { return text.find(word) != std::string::npos; }

// This process gets the signal just before its `count`th store to a heap from now. 0 means never.
void die_before_store(long count, int signal = SIGKILL);
// Returns how many stores lie between one death and the next in a crash test. A fork is slow under a sanitizer, so
// that build kills only at every few stores.
long crash_stride();

// Holds processes back until it is opened.
class Gate {
 public:
  Gate();
  void open(int processes = 1) const;
  void wait() const;

 private:
  Descriptor reader_, writer_;
};

// A forked process, which does not outlive the test.
class Child {
 public:
  explicit Child(const Action& body);
  Child(Child&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}
  Child& operator=(Child other) noexcept {
    std::swap(pid_, other.pid_);
    return *this;
  }
  ~Child();
  // Waits for the child. Returns true if a signal has stopped it, and false if it has ended.
  bool stops() const;
  // Waits for the child. Returns true if it finished, and false if it was killed. Any other end fails the test.
  bool finishes();

 private:
  pid_t pid_;
};

// Bytes that depend on the seed and on their position.
struct Pattern {
  uint64_t seed, length;
  void write(char* address) const;
  bool is_in(const Hold& hold) const;
};

struct Block {
  Hold hold;
  Pattern pattern;
  bool intact() const { return pattern.is_in(hold); }
  Index index() const { return hold.record.index; }
};

struct Letter {
  Ticket ticket;
  Pattern pattern;
};

Block make_block(Heap& heap, uint64_t length);
// Stages a ticket and posts it.
Ticket issue(Heap& heap, Reference target, Reference channel);
// Makes a block, posts a ticket for it and releases it, so that only the ticket pins it.
Letter post(Heap& heap, uint64_t length, Reference channel);
Block receive(Heap& heap, const Letter& letter);
// Waits until the heap has this many members, and returns its statistics. The wait is needed because the kernel may
// release a dead process's file lock a moment after waitpid returns.
Stats stats_with(Heap& heap, uint64_t members);

uint64_t address_space_in_use();

// Lowers a resource limit until the object is destroyed.
class Limit {
 public:
  Limit(int resource, uint64_t value);
  ~Limit();

 private:
  int resource_;
  uint64_t before_;
};

}  // namespace tests
