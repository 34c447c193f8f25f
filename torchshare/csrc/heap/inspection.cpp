#include "inspection.h"

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include "table.h"

namespace torchshare::heap {
namespace {

// A private copy of the header and the records.
class Snapshot {
 public:
  explicit Snapshot(const File& file) : file_(file), header_(new Header()) {
    Table::check_identity(file);
    file.read(0, header_.get(), sizeof(Header));
    end_ = std::min<uint64_t>(header_->record_end, std::min<uint32_t>(header_->chunk_count, kMaxChunks) * kChunkRecords);
    records_.reset(new Record[end_]());
    for_each_chunk([&](uint64_t offset, Index first, uint32_t count) {
      file.read(offset, &records_[first], count * sizeof(Record));
    });
  }

  const Header& header() const { return *header_; }

  uint64_t held_bytes(uint32_t member) const {
    uint64_t bytes = 0;
    for_each_chunk([&](uint64_t offset, Index first, uint32_t count) {
      uint64_t row[kChunkRecords / 64] = {};
      file_.read(offset + sizeof(Chunk::records) + member * sizeof row, row, sizeof row);
      for (uint32_t at = 0; at < count; ++at) bytes += row[at / 64] >> at % 64 & 1 ? size_of_block(first + at) : 0;
    });
    return bytes;
  }

  std::vector<Inspection::Channel> channels() const {
    std::map<Index, std::set<Index>> unread;  // by channel: the targets of its tickets
    for (Index index = kNone + 1; index < end_; ++index) {
      Record& record = records_[index];
      if (carries_tickets(record.kind)) unread[index];
      if (record.kind != Kind::Ticket || record.stager() != kPosted) continue;
      const Index channel = record.ticket.channel;
      unread[channel < end_ && carries_tickets(records_[channel].kind) ? channel : kNone].insert(record.ticket.target);
    }
    std::vector<Inspection::Channel> found;
    for (const auto& [index, targets] : unread) {
      uint64_t bytes = 0;
      for (const Index target : targets) bytes += size_of_block(target);
      found.push_back({index == kNone ? 0 : uint64_t(records_[index].serial), kind_of(records_[index]), bytes});
    }
    return found;
  }

 private:
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    for (Index first = 0; first < end_; first += kChunkRecords) {
      visit(header_->chunk_offsets[first / kChunkRecords], first, std::min(end_ - first, kChunkRecords));
    }
  }

  uint64_t size_of_block(Index index) const {
    return index < end_ && records_[index].kind == Kind::Block ? uint64_t(records_[index].size) : 0;
  }

  static const char* kind_of(Record& channel) {
    if (channel.kind == Kind::Queue) return channel.maxsize() == kKeepsNewest ? "latest" : "queue";
    if (channel.kind != Kind::Channel) return "unknown";
    return channel.stands_for != 0 ? "forwarded" : channel.inode() == 0 ? "start-up" : "pipe";
  }

  const File& file_;
  std::unique_ptr<Header> header_;
  std::unique_ptr<Record[]> records_;
  Index end_;
};

}  // namespace

Inspection inspect(int descriptor) {
  const File file = File::open_to_read(descriptor);
  const Snapshot snapshot(file);
  const Header& header = snapshot.header();
  Inspection found{header.used_bytes, header.idle_bytes, file.resident_bytes(), {}, snapshot.channels()};
  for (uint32_t number = 0; number < std::min<uint32_t>(header.member_end, kMaxMembers); ++number) {
    const Member& member = header.members[number];
    if (member.state == State::Free || member.pid == 0 || !file.lives(member.life)) continue;
    found.processes.push_back({member.pid, member.pid_namespace, snapshot.held_bytes(number), member.waits_for,
                               member.waits_on, header.lock >> 1 == member.life});
  }
  return found;
}

}  // namespace torchshare::heap
