// Offsets and page tables, which FmhaAttention and FmhaKvAppend read alike. Each function throws
// Error to refuse.
#pragma once

#include "tensorrt/layout.h"

namespace fmha::trt {

// The batch that `q_offsets` describes.
Dim sequencesOf(const Shape& offsets);

// The tokens that a row of the table can name. The batch of `pool` counts pages.
Dim pagedCapacity(const Extent& pool, const Shape& table, const Dim& sequences);

// For known shapes that passed the check above.
Paging pagingOf(const Extent& pool, const Shape& table, int32_t sequences);

}  // namespace fmha::trt
