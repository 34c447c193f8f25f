// Errors, classes that own a descriptor or a mapping, and small helpers.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <stdexcept>
#include <string>
#include <utility>

namespace torchshare::heap {

// The text is for the user: it gives the cause and the remedy.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A ticket names memory that no longer exists.
struct Expired : Error {
  using Error::Error;
};

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

// Moves a descriptor to a number above 2. A program that closed a standard stream expects to get that number back,
// and libraries write to the number even while it is closed. The result is empty, with errno set, if the descriptor
// is empty or cannot be moved.
inline Descriptor above_standard_streams(Descriptor descriptor) {
  if (!descriptor || descriptor.get() > STDERR_FILENO) return descriptor;
  return Descriptor(fcntl(descriptor.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
}

class Mapping {
 public:
  Mapping() = default;
  Mapping(void* address, size_t size) : address_(address), size_(size) {}
  Mapping(Mapping&& other) noexcept : address_(other.release()), size_(other.size_) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(address_, other.address_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping() {
    if (address_) munmap(address_, size_);
  }

  explicit operator bool() const { return address_ != nullptr; }
  template <class T>
  T* as() const {
    return static_cast<T*>(address_);
  }
  void* release() { return std::exchange(address_, nullptr); }

 private:
  void* address_ = nullptr;
  size_t size_ = 0;
};

inline uint64_t page_size() {
  static const uint64_t size = sysconf(_SC_PAGESIZE);
  return size;
}

// Repeats a system call for as long as signals interrupt it.
template <class Call>
auto uninterrupted(Call call) {
  auto result = call();
  while (result == -1 && errno == EINTR) result = call();
  return result;
}

// This clock is read without a system call, and is the same in every time namespace. It can be set back, so
// callers compare only unsigned differences: a time in the future then counts as long ago.
inline uint64_t milliseconds_now() {
  timespec now;
  clock_gettime(CLOCK_REALTIME_COARSE, &now);
  return uint64_t(now.tv_sec) * 1000 + now.tv_nsec / 1'000'000;
}

// Returns `a - b`, or 0 if that would be negative.
constexpr uint64_t less(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }

// `step` is a power of two.
constexpr uint64_t round_down(uint64_t value, uint64_t step) { return value & ~(step - 1); }
constexpr uint64_t round_up(uint64_t value, uint64_t step) { return round_down(value + step - 1, step); }

// Returns a text such as "3145728 bytes (3.0 MiB)".
inline std::string describe_bytes(uint64_t bytes) {
  std::string exact = std::to_string(bytes) + " bytes";
  if (bytes < 1024) return exact;
  const char* unit = "KMGTPE";
  double scaled = bytes / 1024.0;
  for (; scaled >= 1024; scaled /= 1024) ++unit;
  char rounded[32];
  std::snprintf(rounded, sizeof rounded, " (%.1f %ciB)", scaled, *unit);
  return exact + rounded;
}

}  // namespace torchshare::heap
