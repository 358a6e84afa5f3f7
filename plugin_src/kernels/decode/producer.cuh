// One warp's part in filling the stages of the wide kernel.
#pragma once

#include "kernels/decode/widener.cuh"

namespace fmha::decode {

class Producer {
 public:
  __device__ __forceinline__ Producer(const WideParams& params, const Segment& segment, int warp)
      : maps_(params), params_(params.common), segment_(segment), warp_(warp) {}

  // `state` is the segment's first, whose stage the QK warps fill with Q.
  __device__ __forceinline__ void start(int kvTiles, Stage state) {
    kvTiles_ = kvTiles;
    if (ptx::electOne()) ptx::arrive(state.full());
    outer_.start(params_, segment_, *this);
  }

  __device__ __forceinline__ void fillOtherStages(Stage state) {
#pragma unroll 1
    for (int kvTile = 0; kvTile < kStages - 1; ++kvTile) {
      state.advance();
      if (kvTile < kvTiles_) load(kvTile, state);
      if (!usesTma(kTile)) ptx::commitCopies();
    }
  }

  // Fills the stage of the KV tile `kLag` before this one, which is at `state`. Q's is KV tile -1.
  template <int kLag>
  __device__ __forceinline__ void refill(int kvTile, Stage state) {
    if (kvTile - kLag >= -1 && kvTile - kLag + kStages < kvTiles_) {
#pragma unroll
      for (int n = 0; n < kLag; ++n) state = state.previous();
      ptx::wait(state.empty(), state.parity);
      load(kvTile - kLag + kStages, state);
    }
    if (!usesTma(kTile)) ptx::commitCopies();
  }

  // Completes a KV tile of a cache that needs widening. `kPending` later ones have been asked for.
  template <int kPending>
  __device__ __forceinline__ void widen(int kvTile, Stage state) const {
    if (usesTma(kTile) || kvTile >= kvTiles_) return;
    ptx::waitCopies<kPending>();
    Widener(state.data() + warp_ * kKGroupBytes).widen();
    ptx::fenceAsyncProxy();
    __syncwarp();
    ptx::arriveIf(ptx::laneNow() == 0, state.full());
  }

  __device__ __forceinline__ int keyOfGroup(uint32_t n) const {
    const int kvTile = n / kGroups;
    return kvTile < kvTiles_ ? keyOf(params_, segment_, kvTile) + placeOf(n) * kPageUnit
                             : kMaxLength;
  }

 private:
  static constexpr uint32_t kGroups =
      kKeys / kPageUnit / kProducerWarps;  // of a warp, in each KV tile
  static_assert(usesTma(kTile) || (isLatent(kTile) && kStages == 3));

  __device__ __forceinline__ int placeOf(uint32_t n) const { return warp_ * kGroups + n % kGroups; }

  __device__ __forceinline__ void load(int kvTile, Stage state) {
    outer_.reach(params_, segment_, *this, kvTile * kGroups);
    const int key = keyOfGroup(kvTile * kGroups);
    if (usesTma(kTile)) return loadBoxes(kvTile, key, state);
    Widener(state.data() + warp_ * kKGroupBytes)
        .load(Cache::ofK(params_), control().role.kvHead,
              KeyGroup(params_, segment_, outer_.of(kvTile), key));
  }

  // A group past the sequence's end is taken from outside the tensor, which gives zeros.
  __device__ __forceinline__ void loadBoxes(int kvTile, int key, Stage state) {
    const Schedule& schedule = params_.schedule;
    const int head = ptx::uniform(control().role.kvHead);
    int pages[kGroups], tokens[kGroups];
#pragma unroll
    for (int n = 0; n < kGroups; ++n, key += kPageUnit) {
      pages[n] = outer_.of(kvTile * kGroups + n);
      tokens[n] = ptx::uniform(key < segment_.sequence.kvLen ? tokenIndexOf(params_, segment_, key)
                                                             : -kPageUnit);
    }
    const uint64_t policy = ptx::cachePolicy(schedule.streams);
    const auto loadGroup = [&](const TensorMap& map, uint32_t to, int n) {
      if (!schedule.multicast) {
        ptx::loadPanels(to, &map, state.full(), tokens[n], head, pages[n], policy);
      } else if (placeOf(n) % 2 == blockIdx.x % 2) {
        ptx::loadPanelsForPair(to, &map, state.full(), tokens[n], head, pages[n], policy);
      }
    };
    if (ptx::electOne()) {
      ptx::arriveExpecting(state.full(), kStageBytes / kProducerWarps);
#pragma unroll
      for (int n = 0; n < kGroups; ++n) {
        loadGroup(maps_.k, state.data() + placeOf(n) * kKGroupBytes, n);
        if (!isLatent(kTile))
          loadGroup(maps_.v, state.data() + kVOffset + placeOf(n) * kVGroupBytes, n);
      }
    }
    __syncwarp();
  }

  const WideParams& maps_;
  const Params& params_;
  const Segment& segment_;
  const int warp_;
  int kvTiles_;
  OuterIndices outer_;
};

}  // namespace fmha::decode
