// A ticket that is damaged, stale, foreign or of another version gives an error, and never other data.
#include <random>

#include "checker.h"

namespace tests {
namespace {

// The bytes come in a vector of exactly their size, so that a sanitizer sees any read beyond them.
std::string decoding_error(const std::vector<unsigned char>& bytes) {
  return error_of([&] { Ticket::decode(bytes.data(), bytes.size()); });
}

}  // namespace

TEST(damaged_tickets_are_refused) {
  const auto heap = Heap::create();
  const Ticket::Bytes encoded = post(*heap, 100, {}).ticket.encode();
  const std::vector<unsigned char> good(encoded.begin(), encoded.end());
  CHECK(decoding_error(good).empty());

  for (size_t at = 0; at < good.size(); ++at) {
    for (int change = 1; change < 256; ++change) {
      auto bytes = good;
      bytes[at] ^= change;
      CHECK(mentions(decoding_error(bytes), at == 0 ? "same version" : "damaged"));
    }
  }
  std::minstd_rand random;
  for (int round = 0; round < 20'000; ++round) {
    auto bytes = good;
    if (round % 2) bytes.resize(random() % (2 * good.size()));
    for (int count = random() % 8; count > 0 && !bytes.empty(); --count) bytes[random() % bytes.size()] = random();
    CHECK(bytes == good || mentions(decoding_error({bytes.begin(), bytes.end()}), "damaged"));
  }
}

// If a change of one byte reached only one byte of the checksum, one in 255 changes of those two would pass.
TEST(each_byte_of_a_ticket_reaches_several_bytes_of_its_checksum) {
  const Ticket good{0x1234'5678'9abc'def0, {3, 17}, {5, 11}, 4321, 7, 99};
  const Ticket::Bytes before = good.encode();
  for (size_t at = 0; at < sizeof good; ++at) {
    for (int change = 1; change < 256; ++change) {
      Ticket changed = good;
      reinterpret_cast<unsigned char*>(&changed)[at] ^= change;
      const Ticket::Bytes after = changed.encode();
      int differing = 0;
      for (size_t place = 0; place < after.size(); ++place) differing += after[place] != before[place];
      CHECK(differing == 0 || differing >= 3);  // None differs if the change was to the struct's padding.
    }
  }
}

// These tickets bypass the checksum, and mix real and made-up references. Each must give the bytes of the target that
// it names, or an error.
TEST(tickets_with_wild_references_give_no_other_data) {
  const auto heap = Heap::create();
  std::vector<Reference> references{{}, {UINT32_MAX, 1}, {kChunkRecords, 0}, {kChunkRecords - 1, 0}};
  std::map<uint64_t, Block> live;  // by serial
  for (int count = 0; count < 40; ++count) {
    const Block block = make_block(*heap, 100);
    references.insert(references.end(), {block.hold.record, issue(*heap, block.hold.record, {}).self});
    live.emplace(block.hold.record.serial, block);
    const Letter gone = post(*heap, 100, {});
    references.insert(references.end(), {gone.ticket.target, gone.ticket.self});
    heap->cancel(gone.ticket);
  }

  std::minstd_rand random;
  const auto pick = [&] {
    const Reference one = references[random() % references.size()], other = references[random() % references.size()];
    return Reference{one.index, random() % 2 ? one.serial : other.serial};
  };
  int given = 0;
  for (int round = 0; round < 20'000; ++round) {
    const Ticket ticket{heap->id() + (round % 8 == 0), pick(), pick(), 0, 0, 0};
    if (round % 64 == 1) heap->cancel(ticket);
    try {
      const Hold hold = heap->redeem(ticket);
      CHECK(ticket.heap == heap->id() && live.at(ticket.target.serial).pattern.is_in(hold));
      heap->release(hold.record.index);
      ++given;
    } catch (const Expired&) {
    }
  }
  CHECK(given > 0 && heap->stats().blocks == live.size());
  CHECK_SOUND(Checker(*heap).fault());
}

TEST(stale_ticket_expires_though_its_record_and_memory_are_reused) {
  const auto heap = Heap::create();
  heap->set_limits(0, MiB);
  const Letter letter = post(*heap, 100, {});
  const Block first = receive(*heap, letter);
  heap->release(first.index());
  const Letter next = post(*heap, 100, {});
  CHECK(next.ticket.target.index == letter.ticket.target.index && next.ticket.self.index == letter.ticket.self.index);
  CHECK(mentions(error_of([&] { heap->redeem(letter.ticket); }), "is gone"));
  heap->cancel(letter.ticket);
  const Block second = receive(*heap, next);
  CHECK(second.hold.address == first.hold.address && second.intact());
}

TEST(other_files_and_versions_are_not_attached) {
  const Descriptor other(memfd_create("other", 0));
  CHECK(mentions(error_of([&] { Heap::attach(other.get()); }), "not a torchshare heap"));
  const auto heap = Heap::create();
  Checker(*heap).header().identity.version += 1;
  CHECK(mentions(error_of([&] { Heap::attach(heap->reopen().get()); }), "same version"));
}

}  // namespace tests
