// FmhaPackMask: a block turns one 64 x 64 tile of the mask into bits and a state.
#include "kernels/common/params.h"
#include "kernels/ptx/launch.cuh"

extern "C" __global__ void __launch_bounds__(fmha::kPackMaskThreads)
    FMHA_NAME(const fmha::PackMaskParams params) {
  using namespace fmha;
  constexpr int kWarps = kPackMaskThreads / 32;
  constexpr int kRowsPerWarp = kMaskTile / kWarps;
  constexpr int kWordsPerTile = kMaskTile / kMaskWordBits;
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int words = ceilDiv(params.keys, kMaskWordBits);
  const int keyTiles = ceilDiv(params.keys, kMaskTile);
  const int rowTiles = ceilDiv(params.rows, kMaskTile);

  ptx::awaitEarlierKernels();
  for (int64_t tile = blockIdx.x; tile < params.matrices * rowTiles * keyTiles; tile += gridDim.x) {
    const int64_t matrix = tile / keyTiles / rowTiles;
    const int firstRow = static_cast<int>(tile / keyTiles % rowTiles) * kMaskTile + warp;
    const int firstWord = static_cast<int>(tile % keyTiles) * kWordsPerTile;
    bool anyVisible = false;
    bool anyHidden = false;
    bool visible[kRowsPerWarp * kWordsPerTile];
#pragma unroll
    for (int i = 0; i < kRowsPerWarp * kWordsPerTile; ++i) {
      const int row = firstRow + i / kWordsPerTile * kWarps;
      const int key = (firstWord + i % kWordsPerTile) * kMaskWordBits + lane;
      const bool inside = row < params.rows && key < params.keys;
      visible[i] = inside && __ldg(params.mask + (matrix * params.rows + row) * params.keys + key);
      anyVisible |= visible[i];
      anyHidden |= inside && !visible[i];
    }
#pragma unroll
    for (int i = 0; i < kRowsPerWarp * kWordsPerTile; ++i) {
      const int row = firstRow + i / kWordsPerTile * kWarps;
      const int word = firstWord + i % kWordsPerTile;
      const uint32_t bits = __ballot_sync(~0u, visible[i]);
      if (lane == 0 && row < params.rows && word < words) {
        // One key fills its word, and so broadcasts where attention cannot tell that it is short.
        params.bits[(matrix * params.rows + row) * words + word] = params.keys == 1 ? -bits : bits;
      }
    }
    anyVisible = __syncthreads_or(anyVisible);
    anyHidden = __syncthreads_or(anyHidden);
    if (threadIdx.x == 0) {
      params.tiles[tile] = !anyVisible ? kTileHidden : anyHidden ? kTileMixed : kTileVisible;
    }
  }
}
