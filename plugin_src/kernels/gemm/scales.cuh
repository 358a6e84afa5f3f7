// The scales of a tile.
#pragma once

#include "kernels/gemm/tile_scheduler.cuh"

namespace fmha::gemm {

// The scales that hold for a whole batch. Nothing waits for them before the tile's end.
class BatchScales {
 public:
  __device__ __forceinline__ BatchScales(const Params& params, const Work& work) {
    const int n = min(ptx::laneNow(), kFactors - 1);
    const float* values = params.buffers.factors[n];
    if (values != nullptr) own_ = __ldg(values + work.batch * params.shape.factorStrides[n]);
  }

  __device__ __forceinline__ float times(float product) const {
#pragma unroll
    for (int n = 0; n < kFactors; ++n) product *= __shfl_sync(~0u, own_, n);
    return product;
  }

 private:
  float own_ = 1;
};

// The product of both block scales, for each token and depth tile. They are fetched one run of
// depth tiles ahead, each lane taking one depth tile of a few tokens. In a wide tile, the four
// lanes that share a token exchange them. In a narrow one every warp needs all, so they go through
// the staging area.
class BlockScales {
 public:
  static constexpr int kRun = kWide ? 4 : 32;

  // One for each of a thread's tokens in a part.
  using Factors = float[kWide ? 2 : kTokens / 4];

  __device__ __forceinline__ BlockScales(const Params& params, const Work& work, int warp)
      : warp_(warp), row_(params.shape.activationScales.row) {
    const Shape& shape = params.shape;
    const Buffers& buffers = params.buffers;
    const int lane = ptx::laneNow();
    const int depthTile = work.firstDepthTile + lane % kRun;
    const int token = kWide ? warp * kWarpRows + lane / kRun : warp;
    weights_ = buffers.weightScales + work.batch * shape.weightScales.batch +
               work.channel / kBlock * shape.weightScales.row + depthTile;
    activations_ = buffers.activationScales + work.batch * shape.activationScales.batch +
                   (work.token + token) * shape.activationScales.row + depthTile;
    depthTiles_ = work.endDepthTile - depthTile;
    tokens_ = buffers.activationScales == nullptr ? 0 : work.tokens - token;
    hasWeights_ = buffers.weightScales != nullptr && work.channel < shape.channels;
  }

  // Starts to load the next run.
  __device__ __forceinline__ void fetch() {
    weight_ = hasWeights_ && depthTiles_ > 0 ? __ldg(weights_) : 1.f;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const int later = kWide ? n / 2 * kPartRows + n % 2 * 8 : n * kConsumerWarps;
      fetched_[n] = depthTiles_ > 0 && later < tokens_ ? __ldg(activations_ + later * row_) : 1.f;
    }
    weights_ += kRun;
    activations_ += kRun;
    depthTiles_ -= kRun;
  }

  // Makes the fetched run the current one.
  __device__ __forceinline__ void advance() {
    if constexpr (!kWide) syncConsumers();
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      float& place =
          kWide ? held_[n] : stagedFloats()[threadIdx.x % 32 * kPitch + warp_ + n * kConsumerWarps];
      place = fetched_[n] * weight_;
    }
    if constexpr (!kWide) syncConsumers();
  }

  __device__ __forceinline__ void get(Factors& factors, int inRun, int part) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < sizeof factors / sizeof(float); n += 2) {
      if constexpr (kWide) {
        factors[n] = __shfl_sync(~0u, held_[2 * part], inRun, kRun);
        factors[n + 1] = __shfl_sync(~0u, held_[2 * part + 1], inRun, kRun);
      } else {
        const auto pair =
            reinterpret_cast<float2*>(stagedFloats() + inRun * kPitch)[2 * n + lane % 4];
        factors[n] = pair.x;
        factors[n + 1] = pair.y;
      }
    }
  }

 private:
  static constexpr int kCount = kWide ? 2 * kParts : kTokens / kConsumerWarps;
  static constexpr int kPitch = kTokens + 2;

  int warp_;
  int64_t row_;
  const float *activations_, *weights_;  // this lane's next
  int depthTiles_, tokens_;              // that are left from there
  bool hasWeights_;
  float held_[kCount], fetched_[kCount], weight_;
};

}  // namespace fmha::gemm
