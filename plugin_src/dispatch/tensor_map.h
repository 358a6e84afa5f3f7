#pragma once

#include <cstdint>
#include <initializer_list>

#include "kernels/common/tensor_map.h"

namespace fmha {

struct MapAxis {
  int64_t size;
  int64_t stride;  // in elements; the first axis is contiguous
  int box;         // what one copy takes of it
};

// Up to five axes, innermost first. In shared memory, a box has swizzled rows of its first axis,
// which are 32, 64 or 128 bytes. An empty axis counts as one element. Throws Error.
void encodeMap(TensorMap& map, const void* data, int elementBytes,
               std::initializer_list<MapAxis> axes);

}  // namespace fmha
