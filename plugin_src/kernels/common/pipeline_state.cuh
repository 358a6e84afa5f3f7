#pragma once

#include <cstdint>

namespace fmha {

// A place in a ring of stages, and the parity of its barriers' phase. `Derived` adds the addresses.
template <typename Derived, int kStages>
struct PipelineState {
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    const bool wraps = stage == kStages - 1;
    stage = wraps ? 0 : stage + 1;
    parity ^= wraps;
  }
  __device__ __forceinline__ Derived next() const {
    Derived state{*this};
    state.advance();
    return state;
  }
  __device__ __forceinline__ Derived previous() const {
    return stage == 0 ? Derived{{kStages - 1, parity ^ 1}} : Derived{{stage - 1, parity}};
  }
};

}  // namespace fmha
