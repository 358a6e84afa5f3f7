// A warp's two matrix products, Q x K and P x V, on tiles in shared memory.
#pragma once

#include "kernels/bert/shared.cuh"
#include "kernels/bert/work.cuh"
#include "kernels/ptx/mma.cuh"

namespace fmha::bert {

using Output = Fragment<kOutTiles>;

// An INT8 accumulator holds the bits of kRounder plus the integer.
constexpr float kEmptyAccumulator = kInt8 ? kRounder : 0.f;

template <bool kSignedA>
__device__ __forceinline__ void multiply(float* sums, const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  if constexpr (kInt8) {
    int32_t integers[4];
    unrolled<4>([&](int i) { integers[i] = __float_as_int(sums[i]); });
    ptx::mmaInt8<kSignedA>(integers, a, b0, b1);
    unrolled<4>([&](int i) { sums[i] = __int_as_float(integers[i]); });
  } else {
    ptx::mma<kTile.type>(sums, a, b0, b1);
  }
}

// This lane's part in loading 16 rows of 32 bytes as (top left, bottom left, top right, ...).
__device__ __forceinline__ int laneOffsetDownFirst() {
  return placeOf(laneIndex() % 16, laneIndex() / 16 * kChunkBytes);
}

class Queries {
 public:
  __device__ __forceinline__ explicit Queries(const Work& work, int buffer = 0)
      : address_(sharedAddress(buffer + work.rowWarp * kGeometry.warpRows * kRowBytes +
                               laneOffsetDownFirst())) {}

  // Call once, when Q has arrived.
  __device__ __forceinline__ void hold() {
    if constexpr (kHeld) unrolled<kDepths>([&](int depth) { load(depth); });
  }

  // The dot products with the 8 x kTiles keys at `keys`.
  template <int kTiles>
  __device__ __forceinline__ void score(Fragment<kTiles>& scores, int keys) {
    const int lane = laneIndex();
    const uint32_t address =
        sharedAddress(keys + placeOf(lane % 8 + lane / 16 * 8, lane / 8 % 2 * kChunkBytes));
    scores.each([](float& score, int, int) { score = kEmptyAccumulator; });
    unrolled<kDepths>([&](int depth) {
      if constexpr (!kHeld) load(depth);
      unrolled<kTiles / 2>([&](int n) {
        uint32_t b[4];
        ptx::loadMatrices(b, moved(address, 16 * n, depth * kDepthBytes));
        unrolled<kRowTiles>([&](int m) {
          multiply<true>(scores.tile(m, 2 * n), fragments_[depth][m], b[0], b[1]);
          multiply<true>(scores.tile(m, 2 * n + 1), fragments_[depth][m], b[2], b[3]);
        });
      });
    });
  }

 private:
  static constexpr bool kHeld = kTile.options & kHeldQueries;
  static constexpr int kDepths = kGeometry.rowBytes / kDepthBytes;

  __device__ __forceinline__ void load(int depth) {
    unrolled<kRowTiles>([&](int m) {
      ptx::loadMatrices(fragments_[depth][m], moved(address_, 16 * m, depth * kDepthBytes));
    });
  }

  uint32_t address_;
  uint32_t fragments_[kDepths][kRowTiles][4];
};

// Stops ptxas from starting more columns than there are registers for.
__device__ __forceinline__ void limitLookahead() {
  if (kOutTiles > 16 && (kInt8 || __CUDA_ARCH__ < 800)) __syncwarp();
}

// output += P x V, and sums += P x 1.
template <int kTiles>
__device__ __forceinline__ void addValues(Output& output, Fragment<1>& sums,
                                          Fragment<kTiles>& probs, int values) {
  constexpr uint32_t kOnes = kTile.type == DType::kF16 ? 0x3c003c00 : 0x3f803f80;
  const uint32_t address = sharedAddress(values + laneOffsetDownFirst());
  unrolled<kTiles / 2>([&](int depth) {
    uint32_t a[kRowTiles][4];
    unrolled<kRowTiles>([&](int m) {
      const float* pairs = probs.tile(m, 2 * depth);
      unrolled<4>([&](int i) { a[m][i] = ptx::pack<kTile.type>(pairs[2 * i], pairs[2 * i + 1]); });
      if constexpr (kRoundedSum) multiply<false>(sums.tile(m, 0), a[m], kOnes, kOnes);
    });
    unrolled<kOutTiles / 2>([&](int n) {
      uint32_t b[4];
      ptx::loadMatricesTransposed(b, moved(address, 16 * depth, n * kDepthBytes));
      unrolled<kRowTiles>([&](int m) {
        multiply<false>(output.tile(m, 2 * n), a[m], b[0], b[1]);
        multiply<false>(output.tile(m, 2 * n + 1), a[m], b[2], b[3]);
      });
      if (n % 4 == 3) limitLookahead();
    });
  });
}

// INT8 probabilities come in units of FP16's smallest subnormal. Converting two of them to FP16
// then rounds both to integers in one instruction, where an integer conversion runs at an eighth of
// the rate.
constexpr float kLog2ProbUnit = -24;
constexpr float kProbUnit = 1.f / (1 << 24);
constexpr uint32_t kEvenBytes = 0x6420;
constexpr uint32_t kOddBytes = 0x7531;

// output = output x rescale + round(P) x V, and likewise sums.
//
// The order of keys is free as long as P and V agree, so a lane's four bytes are the keys 2t,
// 2t + 1, 2t + 8 and 2t + 9 that its scores already are. V is transposed in pairs of columns and
// then parted: of each 16 columns, the first output tile has the even ones and the second the odd.
template <int kTiles>
__device__ __forceinline__ void addInt8Values(Output& output, Fragment<1>& sums,
                                              Fragment<kTiles>& probs, const RowValues& rescale,
                                              int values) {
  constexpr int kDepths = kTiles / 4;
  static_assert(8 * kTiles * 255 * 128 <= 1 << 22, "a kvTile's sum must fit beside kRounder");
  uint32_t a[kDepths][kRowTiles][4];
  unrolled<kDepths>([&](int depth) {
    unrolled<4 * kRowTiles>([&](int i) {
      const auto rounded = [&](int n) {
        const float* pair = probs.pair(i / 4 * 2 + i % 2, 4 * depth + i / 2 % 2 * 2 + n);
        return ptx::pack<DType::kF16>(pair[0], pair[1]);
      };
      a[depth][i / 4][i % 4] = __byte_perm(rounded(0), rounded(1), kEvenBytes);
    });
  });
  const auto clear = [](float& sum, int, int) { sum = kRounder; };
  const auto fold = [&](float& total, float product, int row) {
    total = fmaf(total, rescale[row], product - kRounder);
  };

  constexpr uint32_t kOnes = 0x01010101;
  Fragment<1> kvTileSums;
  kvTileSums.each(clear);
  unrolled<kDepths>([&](int depth) {
    unrolled<kRowTiles>(
        [&](int m) { multiply<false>(kvTileSums.tile(m, 0), a[depth][m], kOnes, kOnes); });
  });
  unrolled<kLaneRows>([&](int row) { fold(*sums.pair(row, 0), *kvTileSums.pair(row, 0), row); });

  const uint32_t address = sharedAddress(values + placeOf(laneIndex(), 0));
  unrolled<kOutTiles / 2>([&](int n) {
    Fragment<2> product;
    product.each(clear);
    unrolled<kDepths>([&](int depth) {
      uint32_t b[4];
      ptx::loadMatricesTransposed(b, moved(address, 32 * depth, n * kChunkBytes));
      unrolled<2>([&](int odd) {
        const uint32_t b0 = __byte_perm(b[0], b[1], odd ? kOddBytes : kEvenBytes);
        const uint32_t b1 = __byte_perm(b[2], b[3], odd ? kOddBytes : kEvenBytes);
        unrolled<kRowTiles>(
            [&](int m) { multiply<false>(product.tile(m, odd), a[depth][m], b0, b1); });
      });
    });
    product.each([&](float& sum, int row, int column) {
      fold(output.pair(row, 2 * n + column / 8)[column % 2], sum, row);
    });
    limitLookahead();
  });
}

}  // namespace fmha::bert
