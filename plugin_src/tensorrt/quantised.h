// What FmhaAttention and FmhaKvAppend read alike of docs/quantised.md. Each function throws Error
// to refuse.
#pragma once

#include <string>

#include "tensorrt/layout.h"

namespace fmha::trt {

inline bool is16Bit(nv::DataType type) {
  return type == nv::DataType::kHALF || type == nv::DataType::kBF16;
}

// The type that a tensor's elements have for a kernel, and the type that they travel as.
DType kernelType(nv::DataType type);
nv::DataType tensorType(DType type);

// Whether the attribute kv_type asks for an FP4 cache.
bool isFp4Cache(const std::string& kvType);

// The bytes of an FP4 tensor, and its block scales.
inline Part fp4Bytes(const Part& part) { return {part.heads, part.size / 2}; }
inline Part fp4Scales(const Part& part) { return {part.heads, part.size / kFp4Block}; }

void checkScaleAttribute(const char* name, float value);
void checkScaleInput(const char* name, const Shape& shape);

// The block scales of an FP4 tensor of this extent.
void checkFp4Scales(const char* name, const Shape& shape, const Layout& layout,
                    const Extent& extent);

}  // namespace fmha::trt
