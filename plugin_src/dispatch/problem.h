// The two arguments of the dispatcher: what to compute, and on what.
#pragma once

#include <algorithm>
#include <string>

#include "kernels/common/params.h"

namespace fmha {

struct Problem {
  DType type = DType::kF16;        // of Q
  DType kvType = DType::kF16;      // of V, and of K unless Q is INT8
  DType sourceOfQ = DType::kInt8;  // with block scales: if 16-bit, the kernel quantises Q itself
  AttentionShape shape;
  // Which optional inputs are present.
  bool kvLengths = false;
  bool keyMask = false;
  bool packedMask = false;
  bool bias = false;
  bool alibi = false;
  bool sinks = false;
  bool offsets = false;
  bool lse = false;
  bool paged = false;
  bool treeMask = false;
  bool latent = false;          // V is the first columns of K
  bool biasMisaligned = false;  // its address is no multiple of 16
  bool quantize = false;        // 16-bit inputs first become the block-scaled form
  bool transposedV = false;     // as quantising leaves it: see kTransposedKeys
  bool joinedPages = false;     // the keys' offsets are those of a copy of pages
  bool deviceScales = false;    // any of the four scales is an input
  int64_t wideningBytes = 0;    // of workspace that widening.h may take

  // INT8 Q and K with E4M3 V, each with a scale for each block.
  bool isBlockScaled() const { return type == DType::kInt8 && kvType == DType::kE4M3; }

  // One of the forms of docs/quantised.md.
  bool isQuantised() const { return quantize || kvType == DType::kE4M3 || kvType == DType::kE2M1; }

  // Sequences x heads. With offsets, the whole batch counts as one sequence.
  int64_t batchHeads() const { return int64_t{shape.heads} * (offsets ? 1 : shape.batch); }

  // Of one sequence and head; with offsets, the slots of kernels/bert/slots.cuh.
  int64_t queryTiles(int rows) const {
    return offsets ? int64_t{shape.qLen} / rows + std::max(shape.batch, 1)
                   : ceilDiv(shape.qLen, rows);
  }
};

// The same attention, as the context kernels take it. If each sequence has one query, and its heads
// differ in nothing else, those of a key head become its queries and so share a tile.
Problem withHeadsAsQueries(const Problem& problem);

struct Device {
  int sm = 0;  // 90 for compute capability 9.0
  int multiprocessors = 0;
  int sharedPerBlock = 0;  // bytes, with opt-in
  int sharedPerMultiprocessor = 0;
  int64_t l2Bytes = 0;
  int cuda = INT32_MAX;  // the version that its driver supports
};

// A typical GPU of this SM, for questions asked without one. Throws Error below SM 75.
Device typicalDevice(int sm);

const char* nameOf(DType type);
std::string describe(const Problem& problem);

}  // namespace fmha
