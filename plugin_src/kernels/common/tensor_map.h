#pragma once

namespace fmha {

// A CUtensorMap, which tells TMA how a tensor lies in memory. dispatch/tensor_map.h fills it.
struct alignas(64) TensorMap {
  unsigned char opaque[128];
};

}  // namespace fmha
