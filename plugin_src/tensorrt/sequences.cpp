#include "tensorrt/sequences.h"

#include "base/error.h"

namespace fmha::trt {

Dim sequencesOf(const Shape& offsets) {
  if (offsets.size() != 1 || offsets[0].value() == 0) {
    fail("input 'q_offsets' has the shape ", offsets, ": it must be [batch + 1]");
  }
  return offsets[0].known() ? Dim(offsets[0].value() - 1) : Dim();
}

Dim pagedCapacity(const Extent& pool, const Shape& table, const Dim& sequences) {
  if (table.size() != 2 || !table[0].mayEqual(sequences)) {
    fail("input 'page_table' has the shape ", table, ": it must be [", sequences,
         ", pages of a sequence]");
  }
  if (!pool.tokens.known()) return {};
  if (pool.tokens.value() == 0 || pool.tokens.value() % kPageUnit != 0) {
    fail("a page has ", pool.tokens, " tokens: give it a multiple of ", kPageUnit,
         ", and check that the cache's layout fits");
  }
  if (!table[1].known()) return {};
  const int64_t capacity = table[1].value() * pool.tokens.value();
  if (capacity > kMaxLength) {
    fail("a row of 'page_table' names ", capacity, " tokens: keep it to ", kMaxLength);
  }
  return capacity;
}

Paging pagingOf(const Extent& pool, const Shape& table, int32_t sequences) {
  const Paging paging{Divisor::of(static_cast<int32_t>(pool.tokens.value())),
                      static_cast<int32_t>(pool.batch.value()),
                      static_cast<int32_t>(table[1].value())};
  if (paging.pages == 0 && paging.perSequence > 0 && sequences > 0) {
    fail("'page_table' has entries, but the cache has no pages: give it one at least");
  }
  return paging;
}

}  // namespace fmha::trt
