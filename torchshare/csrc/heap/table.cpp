#include "table.h"

#include <algorithm>

#include "procfs.h"

namespace torchshare::heap {
namespace {

constexpr uint64_t kLargestPage = 64 << 10;
constexpr uint64_t kHeaderBytes = round_up(sizeof(Header), kLargestPage);
constexpr uint32_t kSpareRecords = 8;
constexpr uint32_t kMostUnusedKept = 1024;
static_assert(sizeof(Chunk) % kLargestPage == 0);

}  // namespace

void Table::format(const File& file, uint64_t id) {
  file.grow(kHeaderBytes);
  const bool can_punch = file.punch(0, page_size());
  const Mapping mapping = file.map(0, kHeaderBytes);
  Header& header = *mapping.as<Header>();
  header.identity = {kMagic, kVersion, id};
  header.can_punch = can_punch;
  header.file_size = kHeaderBytes;
  header.record_end = kNone + 1;
  header.last_sweep = milliseconds_now();
  header.last_ageing = header.last_sweep;
  header.period_start = header.last_sweep;
  header.proc_device = proc_device();
}

void Table::check_identity(const File& file) {
  Identity identity;
  if (!file.read(0, &identity, sizeof identity) || identity.magic != kMagic) {
    throw Error("this descriptor is not a torchshare heap.");
  }
  if (identity.version != kVersion) {
    throw Error("the other process has a heap of version " + std::to_string(identity.version) + ", and this one reads " +
                std::to_string(kVersion) + ". Install the same version of torchshare for both.");
  }
}

Table::Table(const File& file) : file_(file) {
  check_identity(file);
  header_ = file.map(0, kHeaderBytes);
}

bool Table::matches(Index index, uint64_t serial) const {
  return index != kNone && index < header().record_end && (*this)[index].kind >= Kind::Block &&
         (*this)[index].serial == serial;
}

void Table::catch_up() {
  while (chunks_.size() < header().chunk_count) {
    chunks_.push_back(file_.map(header().chunk_offsets[chunks_.size()], sizeof(Chunk)));
  }
}

bool Table::has_spare() const {
  return header().unused_count + header().chunk_count * kChunkRecords >= header().record_end + kSpareRecords;
}

void Table::add_chunk() {
  Header& h = header();
  if (h.chunk_count == kMaxChunks) {
    throw Error("the shared heap's table is full, at " + std::to_string(kMaxChunks * kChunkRecords) +
                " records for tensors, gaps and unread messages. Stack small tensors into fewer, larger ones.");
  }
  const uint64_t offset = h.file_size;
  chunks_.reserve(chunks_.size() + 1);
  Mapping mapping = file_.map(offset, sizeof(Chunk));
  file_.grow(offset + sizeof(Chunk));
  h.file_size = offset + sizeof(Chunk);
  h.chunk_offsets[h.chunk_count] = offset;
  h.chunk_count += 1;  // COMMIT
  chunks_.push_back(std::move(mapping));
}

Index Table::take() {
  Header& h = header();
  Index index = h.unused.first;
  if (index != kNone) {
    h.unused.first = (*this)[index].peers.next;
    h.unused_count -= 1;
    return index;
  }
  index = h.record_end;
  // Only a rebuild can run out of records here. Every other operation checks has_spare() first.
  if (index >= h.chunk_count * kChunkRecords) add_chunk();
  h.record_end = index + 1;
  return index;
}

void Table::give_back(Index index) {
  Record& record = (*this)[index];
  record.kind = Kind::Unused;
  record.peers.next = header().unused.first;
  header().unused.first = index;
  header().unused_count += 1;
}

void Table::compact() {
  Header& h = header();
  Index end = h.record_end;
  while (end > kNone + 1 && (*this)[end - 1].kind == Kind::Unused) --end;
  h.record_end = end;
  h.unused.first = kNone;
  h.unused_count = 0;
  for (Index index = end - 1; index != kNone; --index) {
    if ((*this)[index].kind == Kind::Unused) give_back(index);
  }
}

bool Table::is_sparse() const {
  return header().unused_count > std::max(header().record_end / 2, kMostUnusedKept);
}

void Table::punch_unused() const {
  const Header& h = header();
  const Index end = h.record_end;
  for (uint32_t number = 0; number < h.chunk_count; ++number) {
    const uint64_t records = std::min(end - std::min(end, number * kChunkRecords), kChunkRecords);
    const uint64_t rows = records ? uint32_t(h.member_end) : 0;
    const auto punch = [&](uint64_t from, uint64_t to) {
      from = round_up(from, page_size());
      if (from < to) file_.punch(h.chunk_offsets[number] + from, to - from);
    };
    punch(records * sizeof(Record), sizeof(Chunk::records));
    punch(sizeof(Chunk::records) + rows * sizeof(Chunk::holds[0]), sizeof(Chunk));
  }
}

void Table::push(List& list, Index index, Links Record::*links) const {
  Links& own = (*this)[index].*links;
  own.previous = kNone;
  own.next = list.first;
  (list.first != kNone ? ((*this)[list.first].*links).previous : list.last) = index;
  list.first = index;
}

void Table::append(List& list, Index index, Links Record::*links) const {
  Links& own = (*this)[index].*links;
  own.previous = list.last;
  own.next = kNone;
  (list.last != kNone ? ((*this)[list.last].*links).next : list.first) = index;
  list.last = index;
}

void Table::remove(List& list, Index index, Links Record::*links) const {
  const Links& own = (*this)[index].*links;
  (own.previous != kNone ? ((*this)[own.previous].*links).next : list.first) = own.next;
  (own.next != kNone ? ((*this)[own.next].*links).previous : list.last) = own.previous;
}

void Table::set_hold(uint32_t member, Index index, bool value) const {
  Cell<uint64_t>& bits = word(member, index);
  const uint64_t bit = uint64_t(1) << index % 64;
  bits = value ? bits | bit : bits & ~bit;  // COMMIT
}

void Table::copy_holds(uint32_t from, uint32_t to) const {
  for (Index base = 0; base < header().record_end; base += 64) {
    if (const uint64_t bits = word(from, base)) word(to, base) = bits;  // COMMIT
  }
}

}  // namespace torchshare::heap
