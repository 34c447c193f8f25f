#include "shelf.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cstring>

namespace torchshare::heap {
namespace {

constexpr int kMostEntries = 128;  // about half of what a socket's buffer takes by default

uint64_t socket_inode(const Descriptor& descriptor) {
  struct stat status;
  return descriptor && fstat(descriptor.get(), &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

// The message of one entry, with room for one descriptor.
struct Packet {
  explicit Packet(const Shelf::Entry& content) : entry(content) {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }

  Shelf::Entry entry;
  iovec data{&entry, sizeof entry};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{};
};

}  // namespace

std::vector<int> Shelf::open() {
  forget_if_closed();
  if (int ends[2]; !in_ && socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0) {
    adopt(Descriptor(ends[0]), Descriptor(ends[1]));
  }
  return in_ ? std::vector{in_.get(), out_.get()} : std::vector<int>();
}

void Shelf::adopt(Descriptor in, Descriptor out) {
  forget_if_closed();
  in_ = above_standard_streams(std::move(in));
  out_ = above_standard_streams(std::move(out));
  in_inode_ = socket_inode(in_);
  out_inode_ = socket_inode(out_);
  if (in_inode_ == 0 || out_inode_ == 0) in_ = Descriptor(), out_ = Descriptor();
}

// A user may close either socket, and its number may then name their own file.
void Shelf::forget_if_closed() noexcept {
  if (socket_inode(in_) != in_inode_) in_.release();
  if (socket_inode(out_) != out_inode_) out_.release();
  if (!in_ || !out_) in_ = Descriptor(), out_ = Descriptor();
}

int Shelf::count() {
  int bytes = 0;
  forget_if_closed();
  return out_ && ioctl(out_.get(), FIONREAD, &bytes) == 0 ? bytes / sizeof(Entry) : 0;
}

bool Shelf::put(const Entry& entry, const Descriptor& descriptor) {
  return !open().empty() && count() < kMostEntries && send(entry, descriptor);
}

bool Shelf::send(const Entry& entry, const Descriptor& descriptor) const {
  Packet packet(entry);
  cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  const int number = descriptor.get();
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof number);
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  return sendmsg(in_.get(), &packet.header, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof entry;
}

// Reads the first entry without removing it, and returns its descriptor. The result is empty if this process cannot
// open another descriptor.
Descriptor Shelf::peek(Entry& entry) const {
  Packet packet({});
  const int flags = MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC;
  if (recvmsg(out_.get(), &packet.header, flags) != sizeof entry) return Descriptor();
  int number = -1;
  if (cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  entry = packet.entry;
  return above_standard_streams(Descriptor(number));
}

// An entry that stays goes in at the back before it is taken off the front, so that a death cannot lose it.
std::map<uint64_t, Descriptor> Shelf::filter(const std::function<bool(const Entry&)>& keep) {
  std::map<uint64_t, Descriptor> heaps;
  for (int left = count(); left > 0; --left) {
    Entry entry;
    Descriptor descriptor = peek(entry);
    if (!descriptor || (keep(entry) && !send(entry, descriptor))) break;
    heaps.emplace(entry.heap, std::move(descriptor));
    crash_point();
    recv(out_.get(), &entry, sizeof entry, MSG_DONTWAIT);
  }
  return heaps;
}

}  // namespace torchshare::heap
