// The kernel that makes the block-scaled form from 16-bit Q, K and V (docs/quantised.md).
//
// A block takes one tile of tokens of one head. K's means and V's largest magnitudes need a whole
// head, so their tiles are read twice: first for a survey of the columns, and soon after, from the
// L2 cache, to be stored. The blocks come in rounds, one for each pair of sequence and key head.
// Queries that have a scale each are left to the attention kernel.
// A round surveys its own pair and stores its queries, and stores K and V of the pair `lag` before.
#pragma once

#include "kernels/common/tile.h"

namespace fmha::quantise {

// A thread holds this many tokens of this many columns.
constexpr int kPatch = 8;
constexpr int kResidentThreads = 1024;
constexpr int kMostTokenShift = 7;  // no tile has fewer tokens than a block of scales
constexpr int kMostColumns = 256;

// Surveys take their counters from a ring of this many, and one more counts the tiles stored.
constexpr int kRing = 512;
// Blocks draw their place in the order from this counter, as CUDA may start them in any order.
constexpr int kDraws = kRing + 1;

// Q, K or V. It is stored as [batch, heads, tokens, size]; but see kTransposedKeys.
struct Operand {
  const uint16_t* data;
  Strides strides;
  uint8_t* stored;
  float* scales;
  int32_t heads, tokens, size, shift;
  Divisor tiles;  // of one head; at least one
};

struct Params {
  Operand operands[3];
  const int32_t* kvLengths;
  float* surveys;  // [pairs, K and V, tiles and their total, the tile's columns]
  uint32_t* counters;
  uint32_t* draws;  // counters + kDraws, a sum for which the kernel has no register
  int32_t pairs, lag;
  Divisor kvHeads;
  // The blocks of a round that are for its own pair, for the earlier one, and both.
  Divisor early, late, whole;
  bool centres;  // K loses its mean
};

}  // namespace fmha::quantise
