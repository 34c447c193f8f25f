// Copying chosen rows of a table or of a CSR matrix into a batch.
//
// The rows of a shuffled batch are far apart, so nearly every one misses the cache. Each loop therefore asks for
// the memory of a row that comes later while it copies the current one.
//
// The caller has checked the row numbers and sized the targets. Nothing in a matrix is trusted: offsets are checked
// when they are read, and so is a column number before it is used as an address.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace torchshare::rows {

template <class T>
struct List {
  const T* items;
  int64_t size;
};

// Where the entries of one row are among those of its matrix.
struct Span {
  int64_t start, count;
};

// The entries of a matrix. Each has a column number and `value_bytes` of value.
template <class Index>
struct Entries {
  const Index* columns;
  const char* values;
  int64_t value_bytes;
};

constexpr int64_t kRowsAhead = 10;
constexpr int64_t kLineBytes = 64;
constexpr int64_t kMostPrefetched = 1024;  // The processor follows a longer row by itself.

inline void prefetch(const void* start, int64_t bytes) {
  const auto first = reinterpret_cast<uintptr_t>(start), end = first + std::min(bytes, kMostPrefetched);
  for (uintptr_t line = first & -kLineBytes; line < end; line += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
}

// Calls `body(bytes)`, with a constant for the size of any number, so that copying one is a single move.
template <class Body>
auto with_size(int64_t bytes, Body body) {
  switch (bytes) {
    case 1: return body(std::integral_constant<int64_t, 1>());
    case 2: return body(std::integral_constant<int64_t, 2>());
    case 4: return body(std::integral_constant<int64_t, 4>());
    case 8: return body(std::integral_constant<int64_t, 8>());
    default: return body(bytes);
  }
}

inline void copy_rows(List<int64_t> rows, const char* table, int64_t stride, int64_t row_bytes, char* target) {
  if (row_bytes == 0) return;
  with_size(row_bytes, [&](auto bytes) {
    for (int64_t at = 0; at < rows.size; ++at) {
      if (at + kRowsAhead < rows.size) prefetch(table + rows.items[at + kRowsAhead] * stride, bytes);
      std::memcpy(target + at * bytes, table + rows.items[at] * stride, bytes);
    }
  });
}

// Returns how many entries the rows have together, or -1 if an offset is outside the `stored` entries.
template <class Index>
int64_t find_spans(List<int64_t> rows, const Index* offsets, int64_t stored, Span* spans) {
  int64_t total = 0;
  for (int64_t at = 0; at < rows.size; ++at) {
    const int64_t start = offsets[rows.items[at]], end = offsets[rows.items[at] + 1];
    if (start < 0 || end < start || end > stored) return -1;
    spans[at] = {start, end - start};
    total += end - start;
  }
  return total;
}

// Calls `visit(row, columns, values, count)` for each row of the batch.
template <class Index, class Visit>
void for_each_row(List<Span> spans, Entries<Index> entries, Visit visit) {
  for (int64_t row = 0; row < spans.size; ++row) {
    if (row + kRowsAhead < spans.size) {
      const auto [start, count] = spans.items[row + kRowsAhead];
      prefetch(entries.columns + start, count * sizeof(Index));
      prefetch(entries.values + start * entries.value_bytes, count * entries.value_bytes);
    }
    const auto [start, count] = spans.items[row];
    visit(row, entries.columns + start, entries.values + start * entries.value_bytes, count);
  }
}

template <class Index>
void fill_csr(List<Span> spans, Entries<Index> entries, Index* offsets, Index* columns, char* values) {
  int64_t done = offsets[0] = 0;
  for_each_row(spans, entries, [&](int64_t row, const Index* own_columns, const char* own_values, int64_t count) {
    std::copy_n(own_columns, count, columns + done);
    std::copy_n(own_values, count * entries.value_bytes, values + done * entries.value_bytes);
    offsets[row + 1] = done += count;
  });
}

// Returns whether the columns of each row ascend, without repeats, from 0 to below `width`.
template <class Index>
bool fill_coo(List<Span> spans, Entries<Index> entries, int64_t width, int64_t* rows, int64_t* columns, char* values) {
  int64_t done = 0;
  bool in_order = true;
  for_each_row(spans, entries, [&](int64_t row, const Index* own_columns, const char* own_values, int64_t count) {
    int64_t last = -1;
    for (int64_t at = 0; at < count; ++at) {
      const int64_t column = own_columns[at];
      in_order &= column > last;
      rows[done + at] = row;
      columns[done + at] = last = column;
    }
    in_order &= last < width;
    std::copy_n(own_values, count * entries.value_bytes, values + done * entries.value_bytes);
    done += count;
  });
  return in_order;
}

// Writes a target from its first byte to its last: zeros, but for the values that are put. It fills a small window
// that stays in the cache and copies that out, so each line of the target is written once and never read.
class DenseWriter {
 public:
  DenseWriter(char* target, int64_t bytes)
      : target_(target), bytes_(bytes), streams_(bytes >= kSmallestStreamed && !(uintptr_t(target) % kLineBytes)) {}

  // `place` is a multiple of `bytes`, and is not lower than in the last call.
  template <class Size>
  void put(int64_t place, const char* value, Size bytes) {
    while (place >= done_ + kWindowBytes) flush();
    std::memcpy(window_ + (place - done_), value, bytes);
  }

  void finish() {
    while (done_ < bytes_) flush();
#ifdef __SSE2__
    _mm_sfence();
#endif
  }

 private:
  static constexpr int64_t kWindowBytes = 2048;
  // A batch this large would not stay in the cache, and stores that bypass the cache are twice as fast.
  static constexpr int64_t kSmallestStreamed = 8 << 20;

  void flush() {
    const int64_t start = std::exchange(done_, done_ + kWindowBytes), bytes = std::min(kWindowBytes, bytes_ - start);
#ifdef __SSE2__
    if (streams_ && bytes == kWindowBytes) {
      auto *from = reinterpret_cast<__m128i*>(window_), *to = reinterpret_cast<__m128i*>(target_ + start);
#pragma GCC unroll 4
      for (size_t at = 0; at < kWindowBytes / sizeof *to; ++at) {
        _mm_stream_si128(to + at, from[at]);
        from[at] = _mm_setzero_si128();
      }
      return;
    }
#endif
    std::memcpy(target_ + start, window_, bytes);
    std::memset(window_, 0, bytes);
  }

  char* const target_;
  const int64_t bytes_;
  const bool streams_;
  int64_t done_ = 0;
  alignas(kLineBytes) char window_[kWindowBytes] = {};
};

// Returns what fill_coo() returns. If that is false, the batch lacks some values.
template <class Index>
bool fill_dense(List<Span> spans, Entries<Index> entries, int64_t width, char* target) {
  DenseWriter writer(target, spans.size * width * entries.value_bytes);
  bool in_order = true;
  with_size(entries.value_bytes, [&](auto bytes) {
    for_each_row(spans, entries, [&](int64_t row, const Index* columns, const char* values, int64_t count) {
      for (int64_t at = 0, last = -1; at < count && in_order; ++at) {
        const int64_t column = columns[at];
        in_order = last < column && column < width;
        if (in_order) writer.put((row * width + column) * bytes, values + at * bytes, bytes);
        last = column;
      }
    });
  });
  writer.finish();
  return in_order;
}

}  // namespace torchshare::rows
