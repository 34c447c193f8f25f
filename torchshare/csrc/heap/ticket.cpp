#include "ticket.h"

#include <cstring>

#include "system.h"

namespace torchshare::heap {
namespace {

// The bytes are the version, the fields in the host's byte order, and a checksum of both.
using Checksum = uint32_t;
constexpr size_t kChecked = sizeof(Ticket::Bytes) - sizeof(Checksum);

template <class T, class Visit>
void for_each_field(T& ticket, Visit visit) {
  visit(ticket.heap);
  visit(ticket.self.index);
  visit(ticket.self.serial);
  visit(ticket.target.index);
  visit(ticket.target.serial);
  visit(ticket.pid);
  visit(ticket.descriptor);
  visit(ticket.sender);
}

Checksum checksum(const unsigned char* bytes) {
  uint64_t state = bytes[0];
  for (size_t at = 1; at < kChecked; at += sizeof(uint64_t)) {
    uint64_t word;
    std::memcpy(&word, bytes + at, sizeof word);
    state ^= word;
    // A product carries a change only towards its higher bits, so one round would hardly spread the top byte.
    for (int round = 0; round < 2; ++round) {
      state *= 0x9e37'79b9'7f4a'7c15;
      state ^= state >> 32;
    }
  }
  return Checksum(state);
}
static_assert((kChecked - 1) % sizeof(uint64_t) == 0);

// Returns whether the bytes are a whole ticket.
bool read_ticket(const unsigned char* bytes, Ticket& ticket) {
  const unsigned char* at = bytes + 1;
  const auto get = [&](auto& field) {
    std::memcpy(&field, at, sizeof field);
    at += sizeof field;
  };
  Checksum expected;
  for_each_field(ticket, get);
  get(expected);
  return expected == checksum(bytes);
}

}  // namespace

Ticket::Bytes Ticket::encode() const {
  Bytes bytes{kVersion};
  unsigned char* at = bytes.data() + 1;
  const auto put = [&](auto field) {
    std::memcpy(at, &field, sizeof field);
    at += sizeof field;
  };
  for_each_field(*this, put);
  put(checksum(bytes.data()));
  return bytes;
}

Ticket Ticket::decode(const void* source, size_t size) {
  const auto* bytes = static_cast<const unsigned char*>(source);
  if (size > 0 && bytes[0] != kVersion) {
    throw Error("a shared tensor's ticket has version " + std::to_string(bytes[0]) + ", and this process reads " +
                std::to_string(kVersion) + ". Install the same version of torchshare for sender and receiver. " +
                "If they have it, the message was damaged on its way.");
  }
  if (Ticket ticket; size == sizeof(Bytes) && read_ticket(bytes, ticket)) return ticket;
  throw Error("a shared tensor's ticket is damaged. Check that only one reader at a time reads this channel, "
              "and that nothing changes a message's bytes; then send the tensor again.");
}

std::vector<Ticket> Ticket::find_all(uint64_t heap, const char* bytes, size_t size) {
  unsigned char opening[1 + sizeof heap] = {kVersion};
  std::memcpy(opening + 1, &heap, sizeof heap);
  std::vector<Ticket> tickets;
  for (const char *at = bytes, *end = bytes + size;; ++at) {
    at = static_cast<const char*>(memmem(at, end - at, opening, sizeof opening));
    if (!at || size_t(end - at) < sizeof(Bytes)) return tickets;
    if (Ticket ticket; read_ticket(reinterpret_cast<const unsigned char*>(at), ticket)) tickets.push_back(ticket);
  }
}

}  // namespace torchshare::heap
