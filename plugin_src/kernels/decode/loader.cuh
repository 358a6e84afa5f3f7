// One warp's part in filling the stages of the wide kernel.
#pragma once

#include "kernels/decode/widener.cuh"

namespace fmha::decode {

class Loader {
 public:
  __device__ __forceinline__ Loader(const WideParams& params, const Segment& segment, int warp)
      : maps_(params), params_(params.common), segment_(segment), warp_(warp) {}

  // `turn` is the segment's first, whose stage the scorers fill with Q.
  __device__ __forceinline__ void start(int steps, Turn turn) {
    steps_ = steps;
    if (ptx::electOne()) ptx::arrive(turn.full());
    outer_.start(params_, segment_, *this);
  }

  __device__ __forceinline__ void fillOtherStages(Turn turn) {
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) {
      turn.advance();
      if (step < steps_) load(step, turn);
      if (!usesTma(kTile)) ptx::commitCopies();
    }
  }

  // Fills the stage of the step `kLag` before this one, which has the turn. Q's is step -1.
  template <int kLag>
  __device__ __forceinline__ void refill(int step, Turn turn) {
    if (step - kLag >= -1 && step - kLag + kStages < steps_) {
#pragma unroll
      for (int n = 0; n < kLag; ++n) turn = turn.previous();
      ptx::wait(turn.empty(), turn.parity);
      load(step - kLag + kStages, turn);
    }
    if (!usesTma(kTile)) ptx::commitCopies();
  }

  // Completes a step of a cache that needs widening. `kPending` later ones have been asked for.
  template <int kPending>
  __device__ __forceinline__ void widen(int step, Turn turn) const {
    if (usesTma(kTile) || step >= steps_) return;
    ptx::waitCopies<kPending>();
    Widener(turn.data() + warp_ * kKGroupBytes).widen();
    ptx::fenceAsyncProxy();
    __syncwarp();
    ptx::arriveIf(ptx::laneNow() == 0, turn.full());
  }

  __device__ __forceinline__ int keyOfGroup(uint32_t n) const {
    const int step = n / kGroups;
    return step < steps_ ? keyOf(params_, segment_, step) + placeOf(n) * kPageUnit : kMaxLength;
  }

 private:
  static constexpr uint32_t kGroups = kKeys / kPageUnit / kLoaderWarps;  // of a warp, in each step
  static_assert(usesTma(kTile) || (isLatent(kTile) && kStages == 3));

  __device__ __forceinline__ int placeOf(uint32_t n) const { return warp_ * kGroups + n % kGroups; }

  __device__ __forceinline__ void load(int step, Turn turn) {
    outer_.reach(params_, segment_, *this, step * kGroups);
    const int key = keyOfGroup(step * kGroups);
    if (usesTma(kTile)) return loadBoxes(step, key, turn);
    Widener(turn.data() + warp_ * kKGroupBytes)
        .load(Cache::ofK(params_), control().role.kvHead,
              KeyGroup(params_, segment_, outer_.of(step), key));
  }

  // A group past the sequence's end is taken from outside the tensor, which gives zeros.
  __device__ __forceinline__ void loadBoxes(int step, int key, Turn turn) {
    const Schedule& schedule = params_.schedule;
    const int head = ptx::uniform(control().role.kvHead);
    int pages[kGroups], tokens[kGroups];
#pragma unroll
    for (int n = 0; n < kGroups; ++n, key += kPageUnit) {
      pages[n] = outer_.of(step * kGroups + n);
      tokens[n] = ptx::uniform(key < segment_.sequence.kvLen ? tokenIndexOf(params_, segment_, key)
                                                             : -kPageUnit);
    }
    const uint64_t policy = ptx::cachePolicy(schedule.streams);
    const auto loadGroup = [&](const TensorMap& map, uint32_t to, int n) {
      if (!schedule.paired) {
        ptx::loadPanels(to, &map, turn.full(), tokens[n], head, pages[n], policy);
      } else if (placeOf(n) % 2 == blockIdx.x % 2) {
        ptx::loadPanelsForPair(to, &map, turn.full(), tokens[n], head, pages[n], policy);
      }
    };
    if (ptx::electOne()) {
      ptx::arriveExpecting(turn.full(), kStageBytes / kLoaderWarps);
#pragma unroll
      for (int n = 0; n < kGroups; ++n) {
        loadGroup(maps_.k, turn.data() + placeOf(n) * kKGroupBytes, n);
        if (!isLatent(kTile))
          loadGroup(maps_.v, turn.data() + kVOffset + placeOf(n) * kVGroupBytes, n);
      }
    }
    __syncwarp();
  }

  const WideParams& maps_;
  const Params& params_;
  const Segment& segment_;
  const int warp_;
  int steps_;
  OuterIndices outer_;
};

}  // namespace fmha::decode
