#include "dispatch/tensor_map.h"

#include <algorithm>

#include "dispatch/driver.h"

namespace fmha {

void encodeMap(TensorMap& map, const void* data, int elementBytes,
               std::initializer_list<MapAxis> axes) {
  constexpr int kMostAxes = 5;
  cuuint64_t sizes[kMostAxes] = {}, strides[kMostAxes] = {};
  cuuint32_t box[kMostAxes] = {};
  const cuuint32_t elementStrides[kMostAxes] = {1, 1, 1, 1, 1};
  cuuint32_t rank = 0;
  for (const MapAxis& axis : axes) {
    sizes[rank] = std::max<int64_t>(axis.size, 1);
    strides[rank] = axis.size > 1 ? axis.stride * elementBytes : 16;
    box[rank++] = axis.box;
  }
  const int rowBytes = axes.begin()->box * elementBytes;
  check(driver().cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap*>(&map),
                                        elementBytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                        : elementBytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                            : CU_TENSOR_MAP_DATA_TYPE_UINT32,
                                        rank, const_cast<void*>(data), sizes, strides + 1, box,
                                        elementStrides, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                        rowBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                        : rowBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                         : CU_TENSOR_MAP_SWIZZLE_32B,
                                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a tensor to the GPU (addresses and strides must be multiples of 16 bytes)");
}

}  // namespace fmha
