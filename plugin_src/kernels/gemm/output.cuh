// From a tile's sums to the output.
#pragma once

#include <cfloat>

#include "kernels/gemm/tile_scheduler.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/narrow_floats.cuh"
#include "kernels/ptx/tma.cuh"

namespace fmha::gemm {

class Output {
 public:
  __device__ __forceinline__ Output(const Params& params, const Work& work, float factor, int warp)
      : params_(params), shape_(params.shape), work_(work), factor_(factor), warp_(warp) {}

  // Each warp stages its 16 tokens of a part in the output's type, as swizzled panels. TMA stores
  // them while the consumers go on, unless the output is not aligned or they end a ragged batch.
  template <int kCount>
  __device__ __forceinline__ void storeWide(const float (&sums)[kCount], int part) const {
    const int first = part * kPartRows + warp_ * kWarpRows;
    if (first >= work_.tokens || work_.channel >= shape_.channels) return;
    const int staging = kStagingOffset + warp_ * 2 * kPanelSize;
    const int lane = ptx::laneNow();
    ptx::waitStoresRead();
    __syncwarp();
    if (shape_.outType == DType::kBF16) {
      stagePairs<DType::kBF16>(sums, staging, lane);
    } else if (shape_.outType == DType::kF16) {
      stagePairs<DType::kF16>(sums, staging, lane);
    } else {
      stageBytes(sums, staging, first, lane);
    }
    ptx::fenceAsyncProxy();
    __syncwarp();

    if (!params_.schedule.alignedOut && is16Bit(shape_.outType)) {
      copyStaged<uint16_t>(staging, first, lane);
    } else if (!params_.schedule.alignedOut) {
      copyStaged<uint8_t>(staging, first, lane);
    } else if (params_.buffers.offsets != nullptr && first + kWarpRows > work_.tokens) {
      copyStaged<uint4>(staging, first, lane);
    } else if (lane == 0) {
      const int batch = shape_.out.batch == 0 ? 0 : work_.batch;
      for (int panel = 0; panel < elementBytes(); ++panel) {
        ptx::storeBox(&params_.out, sharedAt(staging + panel * kPanelSize),
                      work_.channel + panel * kBlock / 2, work_.token + first, batch, 0);
      }
    }
  }

  // The block stages its sums by token. If the depth is split, each rank then adds up some tokens
  // from all ranks, always in the same order; such a cluster has one item only.
  template <int kCount>
  __device__ __forceinline__ void storeNarrow(const float (&sums)[kCount]) const {
    float* staging = stagedFloats();
    const int lane = ptx::laneNow();
    syncConsumers();
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const int token = n / 4 * 8 + lane % 4 * 2 + n % 2;
      staging[token * kSumPitch + warp_ * kWarpRows + n / 2 % 2 * 8 + lane / 4] = sums[n];
    }
    const int ranks = params_.schedule.ranks.value;
    if (ranks == 1) {
      syncConsumers();
    } else {
      ptx::arriveInCluster();
      ptx::waitInCluster();
    }

    // In each pass a warp takes 128 values, of one token if the channels are contiguous.
    const int first = (ranks == 1 ? 0 : ptx::rankInCluster()) + warp_ * ranks;
    const int stride = ranks * kConsumerWarps;
    if (params_.schedule.alignedOut && work_.channel + kBlock <= shape_.channels && ranks == 1) {
      storeWholeRows(lane);
    } else {
      const bool byToken = shape_.outChannelStride == 1;
      const int passes = byToken ? min(kTokens, work_.tokens) : kTokens;
#pragma unroll 1
      for (int pass = first; pass < passes; pass += stride) {
        const int token = byToken ? pass : (pass * 32 + lane) % kTokens;
        const int channel = 4 * (byToken ? lane : (pass * 32 + lane) / kTokens);
        float4* own = reinterpret_cast<float4*>(staging + token * kSumPitch + channel);
        const float4 four[] = {ranks == 1 ? *own : sumOfRanks(own, ranks)};
        uint2 packed[1];
        convert(packed, four, token, 0);
        storeFour(packed[0], token, channel);
      }
    }
    if (ranks > 1) {
      ptx::releaseInCluster();
      ptx::waitInCluster();
    }
  }

 private:
  static constexpr int kPanelSize = kWarpRows * kPanelBytes;

  static __device__ __forceinline__ int inPanels(uint32_t row, uint32_t byte) {
    return byte / kPanelBytes * kPanelSize + row * kPanelBytes +
           (byte % kPanelBytes ^ row % 8 * 16);
  }

  static __device__ __forceinline__ float4 sumOfRanks(float4* own, int ranks) {
    float4 shares[kMaxRanks], sum{};
#pragma unroll
    for (int rank = 0; rank < kMaxRanks; ++rank) {
      shares[rank] = rank < ranks ? *ptx::inBlock(own, rank) : float4{};
    }
#pragma unroll
    for (const float4& share : shares) {
      sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
    }
    return sum;
  }

  __device__ __forceinline__ int elementBytes() const { return is16Bit(shape_.outType) ? 2 : 1; }

  // Tokens and channels count from the start of the tile.
  __device__ __forceinline__ unsigned char* addressOf(int token, int channel) const {
    const int64_t index = work_.batch * shape_.out.batch + (work_.token + token) * shape_.out.row +
                          (work_.channel + channel) * shape_.outChannelStride;
    return static_cast<unsigned char*>(params_.buffers.out) + index * elementBytes();
  }

  __device__ __forceinline__ void storeOne(uint32_t value, int token, int channel) const {
    if (token >= work_.tokens || work_.channel + channel >= shape_.channels) return;
    unsigned char* to = addressOf(token, channel);
    if (is16Bit(shape_.outType)) {
      *reinterpret_cast<uint16_t*>(to) = value;
    } else {
      *to = value;
    }
  }

  // Writes the block scale of a token that kLanes neighbours hold. Returns its reciprocal.
  template <int kLanes>
  __device__ __forceinline__ float scaleBlock(float largest, int token) const {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
    }
    const float scale = fmaxf(largest * (1 / ptx::kLargestE4M3), FLT_MIN);
    if (threadIdx.x % kLanes == 0 && token < work_.tokens) {
      params_.buffers
          .outScales[work_.batch * shape_.outScales.batch +
                     (work_.token + token) * shape_.outScales.row + work_.channel / kBlock] = scale;
    }
    return ptx::reciprocal(scale);
  }

  // Four channels each of the tokens `token`, `token + stride` and so on.
  template <int kCount>
  __device__ __forceinline__ void convert(uint2 (&packed)[kCount], const float4 (&sums)[kCount],
                                          int token, int stride) const {
    const auto each = [&](auto pack) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const float4 s = sums[n];
        packed[n] = pack(float4{s.x * factor_, s.y * factor_, s.z * factor_, s.w * factor_}, n);
      }
    };
    if (shape_.outType == DType::kBF16) {
      each([](float4 v, int) { return packHalves<DType::kBF16>(v); });
    } else if (shape_.outType == DType::kF16) {
      each([](float4 v, int) { return packHalves<DType::kF16>(v); });
    } else if (params_.buffers.outScales == nullptr) {
      each([](float4 v, int) { return uint2{ptx::packE4M3(v.x, v.y, v.z, v.w), 0}; });
    } else {
      each([&](float4 v, int n) {
        const float largest = fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
        const float by = scaleBlock<32>(largest, token + n * stride);
        return uint2{ptx::packE4M3(v.x * by, v.y * by, v.z * by, v.w * by), 0};
      });
    }
  }

  template <DType kType>
  static __device__ __forceinline__ uint2 packHalves(float4 v) {
    return {ptx::pack<kType>(v.x, v.y), ptx::pack<kType>(v.z, v.w)};
  }

  // All of a warp's passes side by side.
  __device__ __forceinline__ void storeWholeRows(int lane) const {
    constexpr int kPasses = kTokens / kConsumerWarps;
    float4 sums[kPasses];
    uint2 packed[kPasses];
#pragma unroll
    for (int n = 0; n < kPasses; ++n) {
      sums[n] = reinterpret_cast<float4*>(stagedFloats() +
                                          (warp_ + n * kConsumerWarps) * kSumPitch)[lane];
    }
    convert(packed, sums, warp_, kConsumerWarps);
    unsigned char* to = addressOf(warp_, 4 * lane);
#pragma unroll
    for (int n = 0; n < kPasses; ++n, to += kConsumerWarps * shape_.out.row * elementBytes()) {
      if (warp_ + n * kConsumerWarps < work_.tokens) storeAligned(to, packed[n]);
    }
  }

  __device__ __forceinline__ void storeAligned(unsigned char* to, uint2 packed) const {
    if (is16Bit(shape_.outType)) {
      *reinterpret_cast<uint2*>(to) = packed;
    } else {
      *reinterpret_cast<uint32_t*>(to) = packed.x;
    }
  }

  __device__ __forceinline__ void storeFour(uint2 packed, int token, int channel) const {
    if (!params_.schedule.alignedOut || work_.channel + channel + 4 > shape_.channels) {
      const uint64_t four = uint64_t{packed.y} << 32 | packed.x;
#pragma unroll 1
      for (int n = 0; n < 4; ++n) storeOne(four >> n * 8 * elementBytes(), token, channel + n);
    } else {
      storeAligned(addressOf(token, channel), packed);
    }
  }

  template <DType kType, int kCount>
  __device__ __forceinline__ void stagePairs(const float (&sums)[kCount], int staging,
                                             int lane) const {
#pragma unroll
    for (int n = 0; n < kCount; n += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = ptx::pack<kType>(sums[n + 2 * i] * factor_, sums[n + 2 * i + 1] * factor_);
      }
      const int place = inPanels(lane % 16, lane / 16 * 16) ^ 4 * n % kPanelBytes;
      ptx::storeMatrices(sharedAt(staging + 4 * n / kPanelBytes * kPanelSize + place), pairs);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void stageBytes(const float (&sums)[kCount], int staging, int first,
                                             int lane) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half * 8 + lane / 4;
      float inverse = 1;
      if (params_.buffers.outScales != nullptr) {
        float largest = 0;
#pragma unroll
        for (int n = 2 * half; n < kCount; n += 4) {
          largest = fmaxf(largest, fmaxf(fabsf(sums[n]), fabsf(sums[n + 1])));
        }
        inverse = scaleBlock<4>(largest * fabsf(factor_), first + row);
      }
#pragma unroll
      for (int n = 2 * half; n < kCount; n += 4) {
        const int place = inPanels(row, lane % 4 * 2) ^ n / 4 * 8;
        *reinterpret_cast<uint16_t*>(sharedMemory + staging + place) =
            ptx::packE4M3(sums[n] * factor_ * inverse, sums[n + 1] * factor_ * inverse);
      }
    }
  }

  // What a warp has staged, in pieces of one type. Neighbouring lanes take neighbours in the
  // output.
  template <typename Piece>
  __device__ __forceinline__ void copyStaged(int staging, int first, int lane) const {
    const int rows = min(kWarpRows, work_.tokens - first);
    const int rowBytes = min(kBlock, shape_.channels - work_.channel) * elementBytes();
    const int lanesInRow = shape_.outChannelStride == 1 ? 8 : 2;
    const int rowStride = shape_.outChannelStride == 1 ? 4 : kWarpRows;
    const int start = lane % lanesInRow * sizeof(Piece), stride = lanesInRow * sizeof(Piece);
#pragma unroll 1
    for (int row = lane / lanesInRow; row < rows; row += rowStride) {
      unsigned char* to = addressOf(first + row, 0) + start * shape_.outChannelStride;
#pragma unroll 4
      for (int byte = start; byte < rowBytes;
           byte += stride, to += stride * shape_.outChannelStride) {
        *reinterpret_cast<Piece*>(to) =
            *reinterpret_cast<const Piece*>(sharedMemory + staging + inPanels(row, byte));
      }
    }
  }

  const Params& params_;
  const Shape& shape_;
  const Work& work_;
  float factor_;
  int warp_;
};

}  // namespace fmha::gemm
