// The element types, by which the wrappers choose their instructions. For host and device.
#pragma once

#include <cstdint>

namespace fmha {

enum class DType : int32_t { kF32, kF16, kBF16, kInt8, kE4M3, kE2M1 };

}  // namespace fmha
