#include "file.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <cerrno>
#include <cinttypes>
#include <cstring>

namespace torchshare::heap {
namespace {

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

Descriptor open_again(int descriptor) {
  const std::string path = "/proc/self/fd/" + std::to_string(descriptor);
  Descriptor result = above_standard_streams(Descriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC)));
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

File::File(Descriptor descriptor) : descriptor_(std::move(descriptor)) {
  struct stat status;
  if (fstat(descriptor_.get(), &status) != 0) fail("inspect the shared heap");
  device_ = status.st_dev;
  inode_ = status.st_ino;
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
  require_intact();
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor(), offset);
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
