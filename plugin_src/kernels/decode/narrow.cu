// Decoding for few rows, on mma.sync with the operands swapped: 16 keys fill the tall side of the
// product and the rows only its 8 columns. All variants without kWide take this loop.
//
// Every warp is its own producer and consumer, with KV tiles and a ring of stages of its own, so no
// warp waits for another until the segment ends.
//
// clang-format off
//   find this block's split                             head_start.cuh
//   for each of its segments:                           tile_scheduler.cuh
//     load Q into registers, and fill the ring          queries.cuh, slab.cuh
//     for each of this warp's KV tiles:                 unless key_mask.cuh hides all of it
//       wait for its copies
//       S' = K x Q'                                     a quantised cache is widened on the way
//       modify and mask S                               score_mod.cuh
//       P = online softmax of S                         rescales O if a maximum rises
//       O' += V' x P'
//       refill the stage
//     merge the warps, the ranks and the splits         merge.cuh
//     store the rows                                    output.cuh
// clang-format on
#include "kernels/common/softmax.cuh"
#include "kernels/common/uncovered.cuh"
#include "kernels/decode/head_start.cuh"
#include "kernels/decode/key_mask.cuh"
#include "kernels/decode/merge.cuh"
#include "kernels/decode/queries.cuh"
#include "kernels/decode/score_mod.cuh"
#include "kernels/ptx/async_copy.cuh"
#include "kernels/ptx/launch.cuh"
#include "kernels/ptx/matrix.cuh"
#include "kernels/ptx/mma.cuh"

namespace fmha::decode {

constexpr int kWarps = kTile.warps;
constexpr int kOctets = kRows / 8;
constexpr int kStageBytes = stageBytes(kTile);
constexpr int kRingBytes = kStages * kStageBytes;
constexpr int kVOffset = isLatent(kTile) ? 0 : Slab<kTile.headSize>::kBytes;
constexpr int kGain = gainOf(kType);
static_assert(kKeys == KeyMaskWindow::kTileKeys && kRows <= 32 &&
              kRows * kPartialPitch * 4 <= kRingBytes);

// Of an accumulator, lane n holds the rows 2 * (n % 4) and the next, at n / 4 and 8 further on.
struct SwappedOrder {
  static constexpr int kRowStride = 1;
  static __device__ constexpr int half(int i) { return i % 2; }
  static __device__ constexpr int key(int i) { return i / 2 * 8; }
};

// What a lane needs to move keys, in any segment.
struct Movers {
  const SlabLoader<kTile.headSize> loadK;
  const SlabLoader<kTile.vHeadSize> loadV;
  const SlabReader<kTile.headSize, false> readK;
  const SlabReader<isLatent(kTile) ? kTile.headSize : kTile.vHeadSize, true> readV;

  __device__ __forceinline__ Movers(const Params& params, const Role& role, int lane)
      : loadK(Cache::ofK(params), role.kvHead, lane),
        loadV(Cache::ofV(params, role), role.kvHead, lane),
        readK(0, lane),
        readV(isLatent(kTile) ? role.firstColumn : 0, lane) {}
};

// One warp's part of a segment.
class Worker {
 public:
  __device__ __forceinline__ Worker(const Params& params, const Role& role, const Segment& segment,
                                    const Movers& movers, int warp)
      : params_(params),
        role_(role),
        segment_(segment),
        movers_(movers),
        warp_(warp),
        lane_(threadIdx.x % 32) {
    const int workers = params.schedule.ranks.value * kWarps;
    const int worker = role.rank * kWarps + warp;
    firstKey_ = segment.firstKey + worker * kKeys;
    keyStride_ = workers * kKeys;
    kvTiles_ = params.schedule.ranks.divide(segment.kvTiles - worker + workers - 1) / kWarps;
#pragma unroll
    for (auto& pair : maximum_) pair[0] = pair[1] = kLowest;
  }

  // Leaves the warp's partial result at the start of its ring.
  __device__ __forceinline__ void run() {
    const uint32_t ring = ptx::sharedAddress(sharedMemory) + warp_ * kRingBytes;
    outer_.start(params_, segment_, *this);
    loadQueries();  // behind the keys, they would arrive only when the whole ring has
#pragma unroll 1
    for (int kvTile = 0; kvTile < kStages; ++kvTile)
      loadKvTile(kvTile, ring + kvTile * kStageBytes);
    if constexpr (kIsQuantised) convertQueries();
    uint32_t stage = ring;
#pragma unroll 1
    for (int kvTile = 0; kvTile < kvTiles_; ++kvTile) {
      if (const uint32_t shown = keyMask_.of(params_, kvTile)) attend(kvTile, stage, shown);
      __syncwarp();
      loadKvTile(kvTile + kStages, stage);
      stage = stage + kStageBytes == ring + kRingBytes ? ring : stage + kStageBytes;
    }
    storePartial();
  }

  // A KV tile has two groups of keys.
  __device__ __forceinline__ int keyOfGroup(int n) const {
    return n / 2 < kvTiles_ ? firstKey_ + n / 2 * keyStride_ + n % 2 * kPageUnit : kMaxLength;
  }

 private:
  // `visible` has the keys that the key mask shows.
  __device__ __forceinline__ void attend(int kvTile, uint32_t stage, uint32_t visible) {
    const int key = firstKey_ + kvTile * keyStride_;
    const bool masked = isMasked(segment_.clear, key) || visible != KeyMaskWindow::kAll;
    if (__builtin_expect(masked, false)) {
      // From here on, lane n holds the bits of row n.
      visible &= visibleBits(params_, segment_, queryOf(params_, role_, segment_, lane_), key);
    }
    ptx::waitCopies<kStages - 1>();
    __syncwarp();
    float scores[kOctets][4];
    multiplyKeys(stage, scores);
    if (__builtin_expect(masked || params_.modifiesScores, false)) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const int row = octet * 8 + lane_ % 4 * 2;
        modifyScores<SwappedOrder>(params_, role_, segment_, scores[octet], 1, row,
                                   key + lane_ / 4);
        hide(scores[octet], visible, row);
      }
    }
    uint32_t probs[kOctets][2];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) updateSoftmax(octet, scores[octet], probs[octet]);
    multiplyValues(stage + kVOffset, probs);
  }

  __device__ __forceinline__ void loadQueries() {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const Query query = queryOf(params_, role_, segment_, octet * 8 + lane_ / 4);
      q_[octet].load(params_, offsetOf(params_.shape.q, segment_, query));
    }
  }

  __device__ __forceinline__ void convertQueries() {
    const float scale = scoreScaleOf(params_);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float own = q_[octet].convert(params_.qType) * scale;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scales_[octet][half] = __shfl_sync(~0u, own, (lane_ % 4 * 2 + half) * 4);
      }
    }
  }

  // Each half of the warp loads one group of keys.
  __device__ __forceinline__ void loadKvTile(int kvTile, uint32_t stage) {
    if (kvTile < kvTiles_) {
      outer_.reach(params_, segment_, *this, 2 * kvTile);
      const int key = firstKey_ + kvTile * keyStride_;
      keyMask_.reach(params_, segment_, kvTile, kvTiles_, key, keyStride_);
      if (keyMask_.of(params_, kvTile) != 0) {
        const int outer = outer_.of(2 * kvTile + lane_ / 16);
        const KeyGroup group(params_, segment_, outer, key + lane_ / 16 * kPageUnit);
        movers_.loadK.load(stage, group);
        if (!isLatent(kTile)) movers_.loadV.load(stage + kVOffset, group);
      }
    }
    ptx::commitCopies();
  }

  __device__ __forceinline__ void multiplyKeys(uint32_t k, float (&scores)[kOctets][4]) const {
    float sums[2][kOctets][4] = {};  // two chains, to halve the latency
#pragma unroll
    for (int column = 0; column < kTile.headSize; column += kSpan) {
      uint32_t pairs[2][2 * kSpread];
      movers_.readK.fetch(k, column, pairs);
#pragma unroll
      for (int n = 0; n < 2 * kSpread; n += 2) {
        const uint32_t keys[4] = {pairs[0][n], pairs[1][n], pairs[0][n + 1], pairs[1][n + 1]};
        const int at = column / 8 + n;
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          ptx::mma<kType>(sums[at / 2 % 2][octet], keys, q_[octet][at], q_[octet][at + 1]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kOctets * 4; ++i) {
      const float scale = kIsQuantised ? scales_[i / 4][i % 2] : params_.shape.scale;
      scores[i / 4][i % 4] = __fmul_rn(sums[0][i / 4][i % 4] + sums[1][i / 4][i % 4], scale);
    }
  }

  __device__ __forceinline__ void hide(float (&scores)[4], uint32_t visible, int row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t bits = __shfl_sync(~0u, visible, row + half) >> lane_ / 4;
      if (!(bits & 1)) scores[half] = -ptx::kInfinity;
      if (!(bits & 1 << 8)) scores[half + 2] = -ptx::kInfinity;
    }
  }

  // The softmax runs down the columns. Its probabilities leave as the second operand of V' x P.
  __device__ __forceinline__ void updateSoftmax(int octet, float (&scores)[4],
                                                uint32_t (&probs)[2]) {
    float (&maximum)[2] = maximum_[octet];
    const float tops[2] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    if (__any_sync(~0u, tops[0] > maximum[0] || tops[1] > maximum[1])) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float top = fmaxf(tops[half], maximum[half]);
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2) {
          top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
        }
        const float rescale = probOf(maximum[half], top);
        maximum[half] = top;
        sum_[octet][half] *= rescale;
#pragma unroll
        for (int i = half; i < kTile.vHeadSize / 4; i += 2) output_[octet][i] *= rescale;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = probOf<kGain>(scores[i], maximum[i % 2]);
      sum_[octet][i % 2] += scores[i];
    }
    probs[0] = ptx::transposeMatrix(ptx::pack<kType>(scores[0], scores[1]));
    probs[1] = ptx::transposeMatrix(ptx::pack<kType>(scores[2], scores[3]));
  }

  __device__ __forceinline__ void multiplyValues(uint32_t v, const uint32_t (&probs)[kOctets][2]) {
#pragma unroll
    for (int column = 0; column < kTile.vHeadSize; column += kSpan) {
      uint32_t pairs[2][2 * kSpread];
      movers_.readV.fetch(v, column, pairs);
#pragma unroll
      for (int n = 0; n < 2 * kSpread; n += 2) {
        const uint32_t values[4] = {pairs[0][n], pairs[0][n + 1], pairs[1][n], pairs[1][n + 1]};
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          ptx::mma<kType>(output_[octet] + column / 4 + 2 * n, values, probs[octet][0],
                          probs[octet][1]);
        }
      }
    }
  }

  __device__ __forceinline__ void storePartial() const {
    constexpr float kExcess = 1.f / (1 << kGain);
    float* partial = reinterpret_cast<float*>(sharedMemory + warp_ * kRingBytes);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* row = partial + (octet * 8 + lane_ % 4 * 2 + half) * kPartialPitch;
        float sum = sum_[octet][half];
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2) {
          sum += __shfl_xor_sync(~0u, sum, distance);
        }
#pragma unroll
        for (int i = half; i < kTile.vHeadSize / 4; i += 2) {
          row[(i / 2 / kSpread * 8 + lane_ / 4) * kSpread + i / 2 % kSpread] =
              output_[octet][i] * kExcess;
        }
        if (lane_ < 4) {
          *reinterpret_cast<float2*>(row + kTile.vHeadSize) = {maximum_[octet][half],
                                                               sum * kExcess};
        }
      }
    }
  }

  const Params& params_;
  const Role& role_;
  const Segment& segment_;
  const Movers& movers_;
  const int warp_, lane_;
  int firstKey_, keyStride_, kvTiles_;
  OuterIndices outer_;
  KeyMaskWindow keyMask_;
  QueryOctet q_[kOctets];
  float scales_[kOctets][2];  // of the scores, over a quantised cache
  float output_[kOctets][kTile.vHeadSize / 4] = {};
  float maximum_[kOctets][2];
  float sum_[kOctets][2] = {};
};

// After the rings. The inbox's messages follow it.
struct Control {
  uint64_t inbox;
  uint32_t isLast;
};
static_assert(sizeof(Control) == 16);

__device__ __forceinline__ Control& control() {
  return *reinterpret_cast<Control*>(sharedMemory + kWarps * kRingBytes);
}

__device__ __forceinline__ Partial mergeWarps(int row) {
  return Partial::merge<(kWarps < 4 ? kWarps : 4)>(kWarps, [&](int warp) {
    const auto* rows = reinterpret_cast<const float*>(sharedMemory + warp * kRingBytes);
    return Partial::load(rows + row * kPartialPitch, kTile.vHeadSize);
  });
}

// Afterwards the rings and the inbox are free again.
__device__ __forceinline__ void endSegment(const Params& params, const Role& role,
                                           const Segment& segment, const Inbox& inbox,
                                           uint32_t parity, int warp,
                                           Merger<kWarps>::Carries& carries) {
  const Merger<kWarps> merger(params, role, segment, warp);
  __syncthreads();
  inbox.awaitCluster();
  merger.deliver(inbox, parity, carries, [](int row) { return mergeWarps(row); });
  __syncthreads();
  merger.mergeSplits(control().isLast, [] { __syncthreads(); });
}

}  // namespace fmha::decode

extern "C" __global__ void __launch_bounds__(fmha::decode::kWarps * 32, 1)
    FMHA_NAME(const __grid_constant__ fmha::decode::Params params) {
  using namespace fmha;
  using namespace fmha::decode;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  ptx::warmArgument<ceilDiv<int>(sizeof params, 64 * kWarps)>(&params, &params + 1, warp);
  const Role role = roleOf(params.schedule);
  FirstPages firstPages;
  if (warp == kWarps - 1) firstPages.find(params);
  const Movers movers(params, role, threadIdx.x % 32);
  const Inbox inbox(params.schedule, role.rank, control().inbox, &control() + 1);
  if (inbox.isUsed() && threadIdx.x == 0) inbox.prepare();
  TileScheduler scheduler = findShare(params, role, firstPages);
  if (params.buffers.qOffsets != nullptr) {  // here the offsets are in L1
    clearUncoveredRows(params.shape, params.buffers, outTypeOf(params), threadIdx.x, kWarps * 32);
  }
  Merger<kWarps>::Carries carries;
  uint32_t parity = 0;
  for (Segment segment; scheduler.next(params, role, segment); parity ^= 1) {
    inbox.open(segment.rows);
    Worker(params, role, segment, movers, warp).run();
    endSegment(params, role, segment, inbox, parity, warp, carries);
  }
}
