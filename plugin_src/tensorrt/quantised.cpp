#include "tensorrt/quantised.h"

#include "base/error.h"

namespace fmha::trt {

using nv::DataType;

DType kernelType(DataType type) {
  if (type == DataType::kHALF) return DType::kF16;
  if (type == DataType::kBF16) return DType::kBF16;
  if (type == DataType::kFP8) return DType::kE4M3;
  return type == DataType::kINT8 ? DType::kInt8 : DType::kF32;
}

DataType tensorType(DType type) {
  if (type == DType::kF16) return DataType::kHALF;
  if (type == DType::kBF16) return DataType::kBF16;
  if (type == DType::kE4M3) return DataType::kFP8;
  return type == DType::kF32 ? DataType::kFLOAT : DataType::kINT8;
}

bool isFp4Cache(const std::string& kvType) {
  if (kvType.empty() || kvType == "e2m1") return !kvType.empty();
  fail("attribute 'kv_type' is ", kvType, ": give e2m1, or leave it empty for the tensors' type");
}

void checkScaleAttribute(const char* name, float value) {
  if (!(value > 0)) fail("attribute '", name, "' is ", value, ": give a positive factor");
}

void checkScaleInput(const char* name, const Shape& shape) {
  for (const Dim& dim : shape) {
    if (!dim.mayEqual(1)) fail("input '", name, "' has the shape ", shape, ": give one element");
  }
}

void checkFp4Scales(const char* name, const Shape& shape, const Layout& layout,
                    const Extent& extent) {
  if (const Shape wanted = layout.shapeOf(extent); !mayEqual(shape, wanted)) {
    fail("input '", name, "' has the shape ", shape, ": it must be ", wanted);
  }
}

}  // namespace fmha::trt
