// A plain tensor as it stands in a pickle: a ticket for its block, and then its form.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "../heap/system.h"
#include "../heap/ticket.h"

namespace torchshare::python {

// The kind of a tensor's elements, as DLPack names it, and their places in the storage.
struct Form {
  static constexpr int kMostDimensions = 5;  // Torch keeps this many inside the tensor itself.
  int64_t code, bits, offset, dimensions;
  std::array<int64_t, kMostDimensions> sizes, strides;

  // Whether it reaches from the first of `length` bytes to the last.
  bool covers(uint64_t length) const {
    uint64_t last = 0;
    for (int at = 0; at < dimensions; ++at) {
      if (sizes[at] == 0) return false;
      last += (sizes[at] - 1) * strides[at];
    }
    return offset == 0 && (last + 1) * (bits / 8) == length;
  }
};

// The numbers follow the ticket, in groups of seven bits. A set top bit says that another group follows.
class View {
 public:
  static constexpr size_t kTicketBytes = sizeof(heap::Ticket::Bytes);
  static constexpr size_t kMostBytes = kTicketBytes + 10 * (4 + 2 * Form::kMostDimensions);

  // Returns the end of what it has written.
  static unsigned char* write(unsigned char* at, const heap::Ticket& ticket, Form form) {
    const auto bytes = ticket.encode();
    at = std::copy(bytes.begin(), bytes.end(), at);
    for_each_number(form, [&](int64_t& field) {
      uint64_t number = field;
      for (; number >= 0x80; number >>= 7) *at++ = number | 0x80;
      *at++ = number;
    });
    return at;
  }

  static Form read_form(const unsigned char* start, size_t size) {
    Form form;
    size_t at = kTicketBytes;
    for_each_number(form, [&](int64_t& field) {
      uint64_t number = 0;
      for (int shift = 0; shift == 0 || start[at - 1] & 0x80; shift += 7) {
        if (at >= size || shift > 56) throw damaged();
        number |= uint64_t(start[at++] & 0x7f) << shift;
      }
      field = number;
    });
    return form;
  }

 private:
  template <class Visit>
  static void for_each_number(Form& form, Visit visit) {
    for (int64_t* field : {&form.code, &form.bits, &form.offset, &form.dimensions}) visit(*field);
    if (form.dimensions > Form::kMostDimensions) throw damaged();
    for (int at = 0; at < form.dimensions; ++at) visit(form.sizes[at]), visit(form.strides[at]);
  }

  static heap::Error damaged() {
    return heap::Error("a shared tensor's ticket is damaged. Check that nothing changes a message's bytes.");
  }
};

}  // namespace torchshare::python
