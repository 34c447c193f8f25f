#include "file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstring>

namespace torchshare::heap {
namespace {

constexpr uint64_t kWindow = 256 << 10;  // how much copy_out() maps at a time

uint64_t soft_limit(int resource) {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

[[noreturn]] void fail(const std::string& action) {
  const int code = errno;
  std::string text = "cannot " + action + ": " + std::strerror(code) + ".";
  if (code == EMFILE) {
    text += " The limit is " + std::to_string(soft_limit(RLIMIT_NOFILE)) +
            " descriptors: close some files, or raise `ulimit -n`.";
  }
  throw Error(text);
}

Descriptor open_again(int descriptor, int access = O_RDWR) {
  const std::string path = "/proc/self/fd/" + std::to_string(descriptor);
  Descriptor result = above_standard_streams(Descriptor(::open(path.c_str(), access | O_CLOEXEC)));
  if (!result) fail("open the shared heap through /proc");
  return result;
}

struct flock byte_of(uint64_t life) {
  struct flock range {};
  range.l_type = F_WRLCK;
  range.l_whence = SEEK_SET;
  range.l_start = life;
  range.l_len = 1;
  return range;
}

bool allocate(int descriptor, int mode, uint64_t offset, uint64_t size) {
  return uninterrupted([&] { return fallocate(descriptor, mode | FALLOC_FL_KEEP_SIZE, offset, size); }) == 0;
}

}  // namespace

bool address_space_is_limited() { return soft_limit(RLIMIT_AS) != RLIM_INFINITY; }

File::File(Descriptor descriptor) : descriptor_(std::move(descriptor)) {
  struct stat status;
  if (fstat(descriptor_.get(), &status) != 0) fail("inspect the shared heap");
  device_ = status.st_dev;
  inode_ = status.st_ino;
  void* page = mmap(nullptr, page_size(), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_.get(), 0);
  if (page != MAP_FAILED) first_page_ = {page, page_size()};
}

File::~File() {
  if (!intact()) descriptor_.release();
}

File File::create(uint64_t id) {
  char name[32];
  std::snprintf(name, sizeof name, "torchshare-%016" PRIx64, id);
  Descriptor descriptor = above_standard_streams(Descriptor(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING)));
  if (!descriptor) fail("create the shared heap (memfd_create)");
  fcntl(descriptor.get(), F_ADD_SEALS, F_SEAL_SHRINK);  // If the file shrank, using its mappings would raise SIGBUS.
  return File(std::move(descriptor));
}

File File::open(int descriptor) { return File(open_again(descriptor)); }

File File::open_to_read(int descriptor) { return File(open_again(descriptor, O_RDONLY)); }

bool File::inspect(struct stat& status) const noexcept {
  return descriptor_ && fstat(descriptor(), &status) == 0 && status.st_dev == device_ && status.st_ino == inode_;
}

bool File::intact() const noexcept {
  struct stat status;
  return inspect(status);
}

struct stat File::require_intact() const {
  struct stat status;
  if (inspect(status)) return status;
  throw Error("this process has closed descriptor " + std::to_string(descriptor()) +
              ", which was torchshare's shared heap. Tensors that it holds are unharmed. Leave that descriptor "
              "open, or import torchshare after the code that closes descriptors.");
}

uint64_t File::resident_bytes() const noexcept {
  struct stat status;
  return inspect(status) ? uint64_t(status.st_blocks) * 512 : 0;
}

void File::grow(uint64_t size) const {
  if (uint64_t(require_intact().st_size) >= size) return;
  // Check the limit before ftruncate, because the kernel would send SIGXFSZ for a size above it.
  if (const uint64_t limit = soft_limit(RLIMIT_FSIZE); size > limit) {
    throw Error("the shared heap would grow to " + describe_bytes(size) + ", above the file size limit of " +
                describe_bytes(limit) + ". Raise `ulimit -f` (RLIMIT_FSIZE), or share fewer tensors at once.");
  }
  if (uninterrupted([&] { return ftruncate(descriptor(), size); }) != 0) {
    fail("grow the shared heap to " + describe_bytes(size));
  }
}

Mapping File::map(uint64_t offset, uint64_t size) const {
  void* address = intact() ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor(), offset)
                           : map_without_descriptor(offset, size);
  if (address != MAP_FAILED) {
    madvise(address, size, MADV_DONTDUMP);  // A core dump would allocate a page for every hole in the file.
    return {address, size};
  }
  if (errno != ENOMEM) fail("map " + describe_bytes(size) + " of the shared heap");
  const uint64_t limit = soft_limit(RLIMIT_AS);
  throw Error("no address space is left to map " + describe_bytes(size) + " of the shared heap. " +
              (limit == RLIM_INFINITY ? "Raise vm.max_map_count"
                                      : "The limit is " + describe_bytes(limit) + ": raise `ulimit -v` (RLIMIT_AS)") +
              ", or hold fewer tensors at once.");
}

// With an old size of 0, mremap makes a second mapping of the same file. remap_file_pages then moves it to `offset`.
void* File::map_without_descriptor(uint64_t offset, uint64_t size) const {
  void* address = mremap(first_page_.as<void>(), 0, size, MREMAP_MAYMOVE);
  if (address == MAP_FAILED && errno == ENOMEM) return MAP_FAILED;
  Mapping mapping(address == MAP_FAILED ? nullptr : address, size);
  if (mapping && syscall(SYS_remap_file_pages, address, size, 0, offset / page_size(), MAP_NONBLOCK) == 0) {
    return mapping.release();
  }
  require_intact();
  return MAP_FAILED;
}

Mapping File::map_private(uint64_t offset, uint64_t size) const noexcept {
  if (!intact()) return {};
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor(), offset);
  return address == MAP_FAILED ? Mapping() : Mapping(address, size);
}

void File::copy_out(uint64_t offset, char* target, uint64_t size) const {
  for (uint64_t at = 0; at < size; at += kWindow) {
    const uint64_t length = std::min(size - at, kWindow), lead = (offset + at) % page_size();
    if (read(offset + at, target + at, length)) continue;
    std::memcpy(target + at, map(offset + at - lead, lead + length).as<char>() + lead, length);
  }
}

bool File::read(uint64_t offset, void* target, uint64_t size) const noexcept {
  return intact() && uint64_t(pread(descriptor(), target, size, offset)) == size;
}

bool File::write(uint64_t offset, const void* source, uint64_t size) const noexcept {
  return offset + size <= soft_limit(RLIMIT_FSIZE) && intact() &&
         uint64_t(uninterrupted([&] { return pwrite(descriptor(), source, size, offset); })) == size;
}

bool File::reserve(uint64_t offset, uint64_t size) const noexcept {
  // Only a lack of memory counts as a failure. If fallocate cannot be used, pages are allocated when they are
  // touched.
  return !intact() || allocate(descriptor(), 0, offset, size) || (errno != ENOSPC && errno != ENOMEM);
}

bool File::punch(uint64_t offset, uint64_t size) const noexcept {
  return intact() && allocate(descriptor(), FALLOC_FL_PUNCH_HOLE, offset, size);
}

Descriptor File::reopen() const {
  require_intact();
  return open_again(descriptor());
}

void File::lock(const Descriptor& description, uint64_t life) {
  struct flock range = byte_of(life);
  if (fcntl(description.get(), F_OFD_SETLK, &range) != 0) fail("lock the shared heap (F_OFD_SETLK)");
}

Mapping File::anchor(const Descriptor& description) noexcept {
  void* address = mmap(nullptr, page_size(), PROT_NONE, MAP_SHARED, description.get(), 0);
  if (address == MAP_FAILED) return {};
  madvise(address, page_size(), MADV_DONTFORK);
  return {address, page_size()};
}

bool File::lives(uint64_t life) const noexcept {
  struct flock range = byte_of(life);
  // If the descriptor was closed and its number reused, the other file answers "not locked". So that answer counts
  // only if the descriptor is intact, and a second query gives it again.
  return fcntl(descriptor(), F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK || !intact() ||
         fcntl(descriptor(), F_OFD_GETLK, &(range = byte_of(life))) != 0 || range.l_type != F_UNLCK;
}

}  // namespace torchshare::heap
