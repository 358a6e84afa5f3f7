// What a consumer warp does in every main loop: its barriers, and its share of the two products.
#pragma once

#include "kernels/common/carry.cuh"
#include "kernels/gen/constants.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace fmha::gen {

using Scores = float[kKeys / 2];
using Probs = uint32_t[kKeys / 4];
using Output = float[kTile.vHeadSize / 2 + (kSumsByOnes ? kOnes / 2 : 0)];
using OutputCarry = Carry<sizeof(Output) / sizeof(float)>;

// With block scales, a product of two matrices of 255 first adds this to every dot product. None is
// negative then, so its bits are those of a subnormal float, and it needs no conversion.
constexpr int kScoreOffset = kOffsetsScores ? 32 * 255 * 255 : 0;
static_assert(!kOffsetsScores || kScoreOffset >= kTile.headSize * 128 * 127);

struct ConsumerWarp {
  const Params& params;
  int index;
  int slot;  // which 16 rows of the tile it takes
  int lane;

  __device__ __forceinline__ int group() const { return index / 4; }
  __device__ __forceinline__ int firstRow(const QueryTile& queries) const {
    return queries.firstRow + slot * kWarpRows;
  }
  // Of one of the warp's rows, in Q or the output.
  __device__ __forceinline__ int64_t offsetOf(const Strides& strides, const QueryTile& queries,
                                              int row) const {
    return queries.batch * strides.batch + queries.head * strides.head +
           (queries.qStart + firstRow(queries) + row) * strides.token;
  }

  __device__ __forceinline__ void awaitKeys(KvTileState place) const {
    ptx::wait(kFull(place.stage()), place.parity());
  }
  __device__ __forceinline__ KvTileState flagsOf(KvTileState place) const {
    return {ptx::uniform(place.record().state)};
  }
  __device__ __forceinline__ KvTileState awaitKvTile(KvTileState place) const {
    awaitKeys(place);
    return flagsOf(place);
  }
  // The KV tile after `kvTile`, if it and the V of `kvTile` are both ready; otherwise a pending
  // one. Called while the products run, it takes two waits out of the softmax's way. With
  // kScoresFirst, V is not asked for: it has until Q x K has started.
  __device__ __forceinline__ KvTileState peek(KvTileState kvTile) const {
    const KvTileState place = kvTile.next();
    const bool hasValues =
        kTile.options & kScoresFirst || ptx::isComplete(vFull(kvTile.stage()), kvTile.parity());
    const bool hasKeys = ptx::isComplete(kFull(place.stage()), place.parity());
    return {ptx::uniform(hasValues && hasKeys ? place.record().state
                                              : place.bits | KvTileState::kPending)};
  }
  __device__ __forceinline__ void awaitValues(KvTileState kvTile) const {
    ptx::wait(vFull(kvTile.stage()), kvTile.parity());
  }
  __device__ __forceinline__ void releaseKeys(KvTileState kvTile) const {
    ptx::arriveIf(lane == 0, kEmpty(kvTile.stage()));
    ptx::arriveIf(lane == 0 && kvTile.is(KvTileState::kLast), qEmpty(kvTile.qStage()));
  }
  __device__ __forceinline__ void releaseValues(KvTileState kvTile) const {
    ptx::arriveIf(lane == 0, vEmpty(kvTile.stage()));
  }

  // Group g waits on named barrier g + 1, at which the group before it arrives.
  __device__ __forceinline__ void startPingPong() const {
    if (group() == kGroups - 1) pingPongArrive();
  }
  __device__ __forceinline__ void pingPongWait() const {
    if (kGroups > 1 && params.pingPong) ptx::syncNamed<2 * kGroupThreads>(group() + 1);
  }
  __device__ __forceinline__ void pingPongArrive() const {
    if (kGroups > 1 && params.pingPong) {
      ptx::arriveNamed<2 * kGroupThreads>(group() == kGroups - 1 ? 1 : group() + 2);
    }
  }

  // INT8: sets every score to kRounder, as the product of two constant matrices, for Q x K to
  // add its integers to. That is cheaper than converting them.
  __device__ __forceinline__ void presetScores(Scores& scores) const {
    if constexpr (kInt8) {
      const uint32_t factors = sharedAt(kLayout.factorsStart) / 16;
      ptx::wgmmaFence();
      ptx::wgmmaShared<DType::kF16>(scores, ptx::constantMatrix(factors),
                                    ptx::constantMatrix(factors + kFactorBytes / 16), false);
      ptx::wgmmaCommit();
    }
  }

  // scores = Q x K'
  __device__ __forceinline__ void startScores(Scores& scores, KvTileState kvTile) const {
    constexpr int kRowBytes = kLayout.q.rowBytes;
    const uint32_t q = sharedAt(0) / 16 + kvTile.qStage() * (kQBytes / 16) +
                       slot / 4 * (kGroupRows * kRowBytes / 16);
    const uint32_t k = sharedAt(kLayout.kStart) / 16 + kvTile.stage() * (kKBytes / 16);
    ptx::wgmmaFence();
    if constexpr (kOffsetsScores) {
      const uint64_t bytes = ptx::constantMatrix(sharedAt(kLayout.factorsStart) / 16);
      ptx::wgmmaUnsigned<kType>(scores, bytes, bytes, false);
    }
#pragma unroll
    for (int byte = 0; byte < kTile.headSize * sizeOf(kType); byte += 32) {
      const int panel = byte / kRowBytes * kRowBytes / 16;
      const int within = byte % kRowBytes / 16;
      ptx::wgmmaShared<kType>(
          scores, ptx::matrixDescriptor<kRowBytes>(ptx::matrixAt(q + panel * kRows + within)),
          ptx::matrixDescriptor<kRowBytes>(ptx::matrixAt(k + panel * kKeys + within)),
          byte > 0 || kInt8 || kOffsetsScores);
    }
    ptx::wgmmaCommit();
  }

  // output += P x V, or = in a query tile's first KV tile
  __device__ __forceinline__ void startOutput(Output& output, const Probs& probs,
                                              KvTileState kvTile) const {
    constexpr int kRowBytes = kLayout.v.rowBytes;
    const uint32_t v = sharedAt(kLayout.vStart) / 16 + kvTile.stage() * (kVBytes / 16);
    // The shared ones stay where they are, so the stride to them shrinks as the keys advance.
    const uint32_t stride =
        kSharedOnes ? sharedAt(kLayout.onesStart) / 16 - v : kKeys * kRowBytes / 16;
    const uint32_t first = ptx::matrixAt(v, stride);
    ptx::wgmmaFence();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const uint32_t moved = key * kRowBytes / 16;
      const uint32_t matrix = first + ptx::matrixAt(moved, kSharedOnes ? -moved : 0);
      ptx::wgmmaRegisters<kProbType>(output, probs + key / 4,
                                     ptx::matrixDescriptor<kRowBytes>(matrix),
                                     key > 0 || !kvTile.is(KvTileState::kFirst));
    }
    ptx::wgmmaCommit();
  }
};

}  // namespace fmha::gen
