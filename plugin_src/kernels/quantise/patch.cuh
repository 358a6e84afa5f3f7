// A block's tile, and the patch of it that each thread keeps in registers.
#pragma once

#include "kernels/common/int8_scale.cuh"
#include "kernels/common/sequence.cuh"
#include "kernels/ptx/async_copy.cuh"
#include "kernels/quantise/config.h"

namespace fmha::quantise {

constexpr Tile kTile = FMHA_TILE;
constexpr int kRows = kTile.rows, kColumns = kTile.headSize, kThreads = kTile.warps * 32;
constexpr int kAcross = kColumns / kPatch, kDown = kRows / kPatch;
static_assert(kAcross * kDown == kThreads && kRows >= 1 << kMostTokenShift);

enum Part { kQ, kK, kV };

struct Work {
  Part part;
  bool surveys;
  int pair;
  int batch, head, tile;
};

// The last pair goes first, so that the L2 cache is left with what attention reads first.
__device__ __forceinline__ Work workOf(const Params& params, int item) {
  const int opening = params.lag * params.early.value;
  const int closing = opening + (params.pairs - params.lag) * params.whole.value;
  int round = 0;
  const auto split = [&](const Divisor& divisor) {
    const int quotient = divisor.divide(item);
    item -= quotient * divisor.value;
    return quotient;
  };
  if (item < opening) {
    round = split(params.early);
  } else if (item < closing) {
    item -= opening;
    round = params.lag + split(params.whole);
  } else {
    item -= closing;
    round = params.pairs + split(params.late);
    item += params.early.value;
  }
  const bool late = item >= params.early.value;
  Work work;
  work.pair = late ? round - params.lag : round;
  work.surveys = item < params.late.value;
  work.batch = params.kvHeads.divide(params.pairs - 1 - work.pair);
  work.head = params.pairs - 1 - work.pair - work.batch * params.kvHeads.value;
  if (late || work.surveys) {
    if (late) item -= params.early.value;
    work.part = split(params.operands[kK].tiles) == 0 ? kK : kV;
  } else {
    item -= params.late.value;
    work.part = kQ;
    const int group = params.kvHeads.divide(params.operands[kQ].heads);
    work.head = work.head * group + split(params.operands[kQ].tiles);
  }
  work.tile = item;
  return work;
}

// The tokens that count.
__device__ __forceinline__ int lengthOf(const Params& params, const Work& work) {
  const int tokens = params.operands[work.part].tokens;
  if (work.part == kQ || params.kvLengths == nullptr) return tokens;
  return clampedLoad(params.kvLengths + work.batch, tokens);
}

__device__ __forceinline__ const uint16_t* rowOf(const Operand& operand, const Work& work,
                                                 int token) {
  const Strides& strides = operand.strides;
  return operand.data + work.batch * strides.batch + work.head * strides.head +
         token * strides.token;
}

__device__ __forceinline__ uint8_t* storedRow(const Operand& operand, const Work& work, int token) {
  const int64_t head = int64_t{work.batch} * operand.heads + work.head;
  return operand.stored + (head * operand.tokens + token) * operand.size;
}

// Fetches a tile into L2, a line for each thread.
__device__ __forceinline__ void prefetch(const Params& params, const Work& work) {
  constexpr int kLineValues = 64, kLines = kColumns / kLineValues;
  static_assert(kRows * kLines == kThreads);
  const Operand& operand = params.operands[work.part];
  const int token = work.tile * kRows + threadIdx.x / kLines;
  const int column = threadIdx.x % kLines * kLineValues;
  if (token < operand.tokens && column < operand.size) {
    ptx::prefetchToL2(rowOf(operand, work, token) + column);
  }
}

// A thread's tokens are neighbours, and a warp takes whole rows.
struct PlainOrder {
  static __device__ __forceinline__ int row() { return threadIdx.x / kAcross * kPatch; }
  static __device__ __forceinline__ int column() { return threadIdx.x % kAcross * kPatch; }
  static __device__ constexpr int down(int i) { return i; }
};

// A thread's tokens are neighbours once V is transposed, and a warp has a whole sector of each of
// its columns.
struct TransposedOrder {
  static constexpr int kWarpsAcross = kAcross / 8;
  static __device__ __forceinline__ int firstPlace() {
    return (threadIdx.x / 32 / kWarpsAcross * 4 + threadIdx.x % 32 / 8) * kPatch;
  }
  static __device__ __forceinline__ int row() {
    return firstPlace() / 16 * 16 + firstPlace() % 16 / 2;
  }
  static __device__ __forceinline__ int column() {
    return (threadIdx.x / 32 % kWarpsAcross * 8 + threadIdx.x % 8) * kPatch;
  }
  static __device__ constexpr int down(int i) { return i % 2 + i / 2 % 2 * 8 + i / 4 * 2; }
};

// Zero where the tensor has nothing that counts.
template <typename Order>
struct PatchIn {
  int row = Order::row(), column = Order::column();  // in the tile
  int counted;                                       // of the tokens from `row` on; may be negative
  uint4 words[kPatch];

  // After the last read, the data is the first to leave the L2 cache.
  template <bool kLast>
  __device__ __forceinline__ void load(const Operand& operand, const Work& work, int length) {
    const int token = work.tile * kRows + row;
    const uint16_t* from = rowOf(operand, work, token) + column;
    counted = column < operand.size ? length - token : 0;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const auto* address = reinterpret_cast<const uint4*>(from);
      words[i] = Order::down(i) >= counted ? uint4{} : kLast ? __ldcs(address) : __ldcg(address);
      from += (Order::down(i + 1) - Order::down(i)) * operand.strides.token;
    }
  }

  // The word that holds column j of row i.
  __device__ __forceinline__ uint32_t pairAt(int i, int j) const {
    const uint32_t pairs[] = {words[i].x, words[i].y, words[i].z, words[i].w};
    return pairs[j / 2];
  }

  __device__ __forceinline__ float at(int i, int j) const {
    return ptx::unpack<kTile.type>(pairAt(i, j), j % 2);
  }

  // The largest magnitude of a row.
  __device__ __forceinline__ float largestOfRow(int i) const {
    const uint32_t pair =
        ptx::largerOfPairs<kTile.type>(ptx::largerOfPairs<kTile.type>(words[i].x, words[i].y),
                                       ptx::largerOfPairs<kTile.type>(words[i].z, words[i].w));
    return ptx::largerMagnitude(ptx::unpack<kTile.type>(pair, 0), ptx::unpack<kTile.type>(pair, 1));
  }

  // The same of a column, with any sign.
  __device__ __forceinline__ float largestOfColumn(int j) const {
    uint32_t pair = pairAt(0, j);
#pragma unroll
    for (int i = 1; i < kPatch; ++i) pair = ptx::largerOfPairs<kTile.type>(pair, pairAt(i, j));
    return ptx::unpack<kTile.type>(pair, j % 2);
  }

  __device__ __forceinline__ float sumOfColumn(int j) const {
    float sum = at(0, j);
#pragma unroll
    for (int i = 1; i < kPatch; ++i) sum += at(i, j);
    return sum;
  }

  // Makes the compiler widen the values again: they would not fit in the registers.
  __device__ __forceinline__ void forgetValues() {
#pragma unroll
    for (uint4& w : words) asm volatile("" : "+r"(w.x), "+r"(w.y), "+r"(w.z), "+r"(w.w));
  }

  // `bytesOf(i)` is the patch's row i. Ordinary stores would push tiles out of the L2 cache before
  // their second read: 6% slower on an H100 (24 heads of 4,608 x 128).
  template <typename BytesOf>
  __device__ __forceinline__ void store(const Operand& operand, const Work& work,
                                        BytesOf bytesOf) const {
    const int token = work.tile * kRows + row;
    uint8_t* to = storedRow(operand, work, token) + column;
    const int present = column < operand.size ? operand.tokens - token : 0;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const uint2 bytes = bytesOf(i);
      if (Order::down(i) < present) __stcs(reinterpret_cast<uint2*>(to), bytes);
      to += (Order::down(i + 1) - Order::down(i)) * operand.size;
    }
  }

  // `bytesOf(j)` is the patch's column j. Within each 16, the even columns come first.
  template <typename BytesOf>
  __device__ __forceinline__ void storeTransposed(const Operand& operand, const Work& work,
                                                  BytesOf bytesOf) const {
    if (column >= operand.size) return;
    uint8_t* to = storedRow(operand, work, (work.tile * kRows + row) & -kTransposedKeys) +
                  (column / 16 * 16 + column % 16 / 2) * kTransposedKeys +
                  Order::firstPlace() % kTransposedKeys;
#pragma unroll
    for (int j = 0; j < kPatch; ++j) {
      __stcs(reinterpret_cast<uint2*>(to + (j % 2 * 8 + j / 2) * kTransposedKeys), bytesOf(j));
    }
  }
};

using Patch = PatchIn<PlainOrder>;

}  // namespace fmha::quantise
