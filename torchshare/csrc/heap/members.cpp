// Joining a heap, forking, and taking back what the dead held.
#include <sys/random.h>

#include <algorithm>

#include "heap.h"
#include "procfs.h"
#include "watcher.h"

namespace torchshare::heap {
namespace {

constexpr uint32_t kJoinsPerSweep = 32;

// The list is never destroyed, because other threads may fork or release while the process exits.
std::vector<Heap*>& attached() {
  static auto* heaps = new std::vector<Heap*>;
  return *heaps;
}

}  // namespace

std::mutex& Heap::process_mutex() {
  static std::mutex* mutex = [] {
    attached();
    Watcher::get();
    if (pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child) != 0) throw std::bad_alloc();
    return new std::mutex;
  }();
  return *mutex;
}

// Returns the heap that this process made or joined last, other than as a guest. The pointer stays valid without the
// mutex, because the owner of that Heap never destroys it.
Heap* Heap::family_heap() {
  std::lock_guard lock(process_mutex());
  const auto found = std::find_if(attached().rbegin(), attached().rend(), [](Heap* heap) { return !heap->guest_; });
  return found != attached().rend() ? *found : nullptr;
}

std::unique_ptr<Heap> Heap::create() {
  uint64_t id;
  if (uninterrupted([&] { return getrandom(&id, sizeof id, 0); }) != sizeof id) {
    throw Error("getrandom is not available.");
  }
  File file = File::create(id);
  Table::format(file, id);
  return std::unique_ptr<Heap>(new Heap(std::move(file), false));
}

std::unique_ptr<Heap> Heap::attach(int descriptor, bool guest) {
  return std::unique_ptr<Heap>(new Heap(File::open(descriptor), guest));
}

Heap::Heap(File file, bool guest)
    : file_(std::move(file)),
      table_(file_),
      header_(table_.header()),
      space_(file_, table_),
      mutex_(header_.lock, file_, [this](Life life) { return lives(life); }),
      guest_(guest),
      pid_(getpid()),
      pid_namespace_(pid_namespace()) {
  Lock lock(*this);
  if (header_.chunk_count == 0) table_.add_chunk();
  join();
  attached().push_back(this);
}

Heap::~Heap() {
  if (watched_) unwatch();
  std::lock_guard lock(process_mutex());
  attached().erase(std::find(attached().begin(), attached().end(), this));
  anchor_ = Mapping();
}

Heap::Birth Heap::give_birth() {
  Birth birth{header_.last_life += 1, file_.reopen()};
  File::lock(birth.description, birth.life);
  return birth;
}

// The caller has the process's mutex, which holds off forks. A child that was forked meanwhile would inherit the
// descriptor, and this process would seem alive after its death.
void Heap::come_alive() {
  const Birth birth = give_birth();
  anchor_ = File::anchor(birth.description);
  if (!anchor_) throw Error("no address space is left to join the shared heap. Raise `ulimit -v` (RLIMIT_AS).");
  life_ = birth.life;
}

Life Heap::life() {
  std::lock_guard lock(process_mutex());
  if (life_ == 0) come_alive();
  return life_;
}

void Heap::join() {
  me_ = claim_slot(State::Process, life_);
  sign_in();
}

void Heap::sign_in() noexcept {
  header_.members[me_].pid_namespace = pid_namespace_;
  header_.members[me_].pid.publish(pid_);  // COMMIT
}

Heap::Waiting::Waiting(Heap& heap, Wait what, uint64_t queue)
    : member_(heap.me_ == kNobody ? nullptr : &heap.header_.members[heap.me_]) {
  if (!member_) return;
  member_->waits_on = queue;
  member_->waits_for = what;
}

Heap::Waiting::~Waiting() {
  if (member_) member_->waits_for = Wait::Nothing;
}

uint32_t Heap::claim_slot(State state, Life life) {
  header_.joined_since_sweep += 1;
  if (header_.joined_since_sweep >= kJoinsPerSweep || header_.member_end == kMaxMembers) reap_dead();
  for (uint32_t number = 0; number < kMaxMembers; ++number) {
    Member& member = header_.members[number];
    if (member.state != State::Free) continue;
    header_.member_end = std::max<uint32_t>(header_.member_end, number + 1);
    member.pid = 0;
    member.waits_for = Wait::Nothing;
    member.life.publish(life);
    member.guest = guest_;
    member.state = state;  // COMMIT
    return number;
  }
  throw Error("the shared heap has its " + std::to_string(kMaxMembers) +
              " members, and this process would be one more. Run fewer processes at once.");
}

bool Heap::lives(const Member& member) const {
  const int32_t pid = member.pid.observe();
  const bool is_neighbour = pid != 0 && pid_namespace_ != 0 && member.pid_namespace == pid_namespace_;
  return file_.lives(member.life) && !(is_neighbour && has_ended(pid));
}

// This needs no lock: a slot gets another life only after the one that it had has ended.
bool Heap::lives(Life life) const {
  for (uint32_t number = 0; number < header_.member_end; ++number) {
    if (header_.members[number].life.observe() == life) return lives(header_.members[number]);
  }
  return file_.lives(life);
}

// Without the lock the answer is only a hint, because another process may take over the slot meanwhile.
bool Heap::is_dead(uint32_t number) const {
  const Member& member = header_.members[number];
  // The state is read again after lives(), because a member can become immortal without taking the lock.
  return member.state != State::Free && !lives(member) && member.state != State::Immortal;
}

bool Heap::has_family() const {
  for (uint32_t number = 0; number < header_.member_end; ++number) {
    const Member& member = header_.members[number];
    if (number != me_ && member.state != State::Free && !member.guest && lives(member)) return true;
  }
  return false;
}

bool Heap::reap_if_dead(uint32_t member) {
  if (member == me_ || !is_dead(member)) return false;
  space_.on_behalf_of_others([&] {
    for (const List& staged = header_.members[member].staged; staged.first != kNone;) drop_ticket(staged.first);
    table_.for_each_hold(member, [&](Index index) { remove_holder(member, index); });
    space_.reap_cooling([&](Life cooler) { return cooler == header_.members[member].life; });
    space_.owe(header_.idle_bytes);  // The member may have died before it punched out what it owed.
  });
  header_.members[member].state = State::Free;  // COMMIT
  return true;
}

void Heap::reap_dead() {
  for (uint32_t member = 0; member < header_.member_end; ++member) reap_if_dead(member);
  lower_member_end();
}

void Heap::lower_member_end() {
  uint32_t end = header_.member_end;
  while (end > 0 && header_.members[end - 1].state == State::Free) --end;
  header_.member_end = end;
  header_.joined_since_sweep = 0;
}

// Reaps the dead holders of a record. It stops at the first other holder that is alive, since the record stays anyway
// until that holder releases it or is found dead.
void Heap::reap_dead_holders(Index index) {
  for (uint32_t member = 0; member < header_.member_end && table_[index].holders > 1; ++member) {
    const bool holder = member != me_ && header_.members[member].state != State::Free && table_.holds(member, index);
    if (holder && !reap_if_dead(member)) return;
  }
}

// Runs before a fork, and makes the child a holder of all that this process holds. If the fork fails, the description
// with the child's life is closed, so its slot is reaped like that of any dead member.
void Heap::enter_child() noexcept {
  if (me_ == kNobody) return;  // A process that is no member has only blocks that an immortal ancestor holds (DOUBT).
  try {
    Lock lock(*this, {});
    Birth birth = give_birth();
    child_slot_ = claim_slot(State::Process, birth.life);
    child_ = std::move(birth);
    table_.copy_holds(me_, child_slot_);
    table_.for_each_hold(me_, [&](Index index) { table_[index].holders += 1; });
    if (!guest_) shelf_.open();
  } catch (const std::exception&) {
    header_.members[me_].state = State::Immortal;  // DOUBT
    for (uint32_t& count : holds_) count += count != 0;
  }
}

void Heap::before_fork() noexcept {
  Watcher::get().mutex.lock();
  process_mutex().lock();
  for (Heap* heap : attached()) heap->enter_child();
}

void Heap::after_fork_in_parent() noexcept {
  for (Heap* heap : attached()) {
    heap->child_ = Birth();
    heap->child_slot_ = kNobody;
  }
  process_mutex().unlock();
  Watcher::get().mutex.unlock();
}

void Heap::after_fork_in_child() noexcept {
  for (Heap* heap : attached()) {
    const Birth birth = std::exchange(heap->child_, Birth());
    heap->anchor_.release();       // The anchor was not inherited. Another mapping may have its address.
    heap->space_.forget_mapped();  // A child does not inherit the page tables of a shared mapping.
    heap->space_.take_debt();      // The parent pays the debt, so the child drops it.
    heap->pid_ = getpid();
    heap->pid_namespace_ = pid_namespace();
    heap->me_ = std::exchange(heap->child_slot_, kNobody);
    heap->life_ = 0;
    if (heap->me_ == kNobody) continue;
    heap->sign_in();
    heap->anchor_ = File::anchor(birth.description);
    if (heap->anchor_) {
      heap->life_ = birth.life;
    } else {
      heap->header_.members[heap->me_].state = State::Immortal;  // DOUBT
    }
  }
  process_mutex().unlock();
  Watcher::get().running = false;
  Watcher::get().mutex.unlock();
}

}  // namespace torchshare::heap
