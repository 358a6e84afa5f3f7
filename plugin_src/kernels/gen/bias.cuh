// The additive bias. With kBiasTiles it arrives with K. Otherwise a row may start at any element,
// which rules out TMA: while Q x K runs, each consumer warp copies the 16-byte chunks that cover
// its own 16 rows to its scratch.
#pragma once

#include "kernels/common/mask.cuh"
#include "kernels/gen/consumer.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace fmha::gen {

// Inputs that were quantised on the fly keep the bias of their own type.
__device__ __forceinline__ float unpackBias(const Params& params, uint32_t pair, int index) {
  const DType type = is16Bit(kType) ? kType : params.shape.biasType;
  return type == DType::kF16 ? ptx::unpack<DType::kF16>(pair, index)
                             : ptx::unpack<DType::kBF16>(pair, index);
}

// scores = scores * factor + bias, where `addressOf(key)` is this lane's for an ldmatrix of 16
// keys.
template <typename AddressOf>
__device__ __forceinline__ void addBiasMatrices(Scores& scores, float factor, const Params& params,
                                                AddressOf addressOf) {
#pragma unroll
  for (int first = 0; first < kKeys / 2; first += 8) {
    uint32_t pairs[4];
    ptx::loadMatrices(pairs, addressOf(2 * first));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scores[first + i] = fmaf(scores[first + i], factor, unpackBias(params, pairs[i / 2], i % 2));
    }
  }
}

__device__ __forceinline__ void addBiasTile(Scores& scores, float factor, const ConsumerWarp& warp,
                                            KvTileState kvTile) {
  constexpr Panels kPanels = biasPanels();
  const uint32_t row =
      sharedAt(kLayout.biasStart + kvTile.stage() * kBiasBytes +
               kPanels.place(warp.slot * kWarpRows + warp.lane % 16, warp.lane / 16));
  addBiasMatrices(scores, factor, warp.params, [&](int key) {
    return (row ^ key * 2 % kPanels.rowBytes) + key * 2 / kPanels.rowBytes * kPanels.panelBytes();
  });
}

class Bias {
 public:
  __device__ __forceinline__ Bias(const ConsumerWarp& warp, KvTileState state)
      : params_(warp.params),
        queries_(state.queries()),
        batch_(state.biasBatch()),
        firstKey_(state.record().firstKey),
        firstRow_(warp.firstRow(queries_)),
        scratch_(kLayout.biasStart + warp.index * kLayout.biasPerWarp),
        lane_(warp.lane) {}

  __device__ __forceinline__ void startCopy() const {
    __syncwarp();
    if (params_.shape.biasKeyStride == 0) return;
    isWide() ? copyRows<4>() : copyRows<2>();
    ptx::commitCopies();
  }

  // scores = scores * factor + bias
  __device__ __forceinline__ void add(float (&scores)[kKeys / 2], float factor) const {
    ptx::waitCopies<0>();
    __syncwarp();
    if (isWide()) return addElements<float>(scores, factor);
    params_.biasAligned ? addMatrices(scores, factor) : addElements<uint16_t>(scores, factor);
  }

 private:
  __device__ __forceinline__ bool isWide() const {
    return kType == DType::kE4M3 || params_.shape.biasType == DType::kF32;
  }
  __device__ __forceinline__ bool hasRows() const { return params_.shape.bias.token != 0; }

  // Of the KV tile's first key. Rows past the end repeat the last one.
  template <int kBytes>
  __device__ __forceinline__ uintptr_t addressOf(int row) const {
    const AttentionShape& shape = params_.shape;
    const int64_t element = batch_ * shape.bias.batch + queries_.head * shape.bias.head +
                            min(firstRow_ + row, queries_.qLen - 1) * shape.bias.token +
                            firstKey_ * shape.biasKeyStride;
    return reinterpret_cast<uintptr_t>(params_.buffers.bias) + element * kBytes;
  }

  template <int kBytes>
  __device__ __forceinline__ void copyRows() const {
    constexpr int kPitch = biasPitch(kKeys, kBytes);
    const int bytes = min(queries_.kvLen - firstKey_, kKeys) * kBytes;
    if (bytes <= 0) return;
#pragma unroll
    for (int rows = 0; rows < kWarpRows; rows += 4) {
      if (rows > 0 && !hasRows()) break;
      const int row = rows + lane_ / 8;
      const int column = lane_ % 8 * 16;
      const uintptr_t address = addressOf<kBytes>(row);
      const auto* source = reinterpret_cast<const char*>(address & ~uintptr_t{15});
      const int wanted = bytes + static_cast<int>(address & 15);
      const int present = min(params_.biasEnd - source, ptrdiff_t{kPitch});
      const int whole = present & ~15;
#pragma unroll
      for (int offset = 0; offset < kPitch; offset += 128) {
        if (column + offset < min(wanted, whole)) {
          ptx::copyAsync(sharedAt(scratch_ + row * kPitch + column + offset),
                         source + column + offset, true);
        }
      }
      // The tensor may end inside a chunk.
      if (const int offset = whole + lane_ % 8 * 2; offset < min(wanted, present)) {
        shared<uint16_t>(scratch_ + row * kPitch + offset) =
            __ldg(reinterpret_cast<const uint16_t*>(source + offset));
      }
    }
  }

  __device__ __forceinline__ void addMatrices(float (&scores)[kKeys / 2], float factor) const {
    const int row = hasRows() ? lane_ % 16 : 0;
    const uint32_t address = sharedAt(scratch_ + row * biasPitch(kKeys, 2) + lane_ / 16 * 16);
    addBiasMatrices(scores, factor, params_, [&](int key) { return address + key * 2; });
  }

  __device__ __forceinline__ float widen(float value) const { return value; }
  __device__ __forceinline__ float widen(uint16_t value) const {
    return unpackBias(params_, value, 0);
  }

  template <typename Element>
  __device__ __forceinline__ void addElements(float (&scores)[kKeys / 2], float factor) const {
    constexpr int kBytes = sizeof(Element);
    const int rows[2] = {hasRows() ? lane_ / 4 : 0, hasRows() ? lane_ / 4 + 8 : 0};
    const uintptr_t addresses[2] = {addressOf<kBytes>(rows[0]), addressOf<kBytes>(rows[1])};
    if (params_.shape.biasKeyStride == 0) {
      if (queries_.kvLen == 0) return;  // its rows may lie past the bias: see sequenceOf()
      const float values[2] = {widen(__ldg(reinterpret_cast<const Element*>(addresses[0]))),
                               widen(__ldg(reinterpret_cast<const Element*>(addresses[1])))};
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i] = fmaf(scores[i], factor, values[halfOf(i)]);
      return;
    }
    const auto copyOf = [&](int half) {
      const int offset = rows[half] * biasPitch(kKeys, kBytes) + (addresses[half] & 15);
      return reinterpret_cast<const Element*>(sharedMemory + scratch_ + offset) + lane_ % 4 * 2;
    };
    const Element* copies[2] = {copyOf(0), copyOf(1)};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = fmaf(scores[i], factor, widen(copies[halfOf(i)][columnOf(i)]));
    }
  }

  const Params& params_;
  const QueryTile queries_;
  const int batch_, firstKey_, firstRow_, scratch_, lane_;
};

}  // namespace fmha::gen
