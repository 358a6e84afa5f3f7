#include "dispatch/widening.h"

#include <algorithm>
#include <cmath>

#include "dispatch/cost.h"
#include "dispatch/family.h"

namespace fmha::widening {
namespace {

// With fewer, a copy seldom pays, and profiles for decoding had better take no workspace.
constexpr int kLeastQueries = 128;
// Attention multiplies its normalisers by the output's scale, which must not make them vanish.
constexpr float kWidestOutScale = 0x1p40f;

bool copiesK(const Problem& problem) { return problem.type != DType::kInt8; }

// The copies of a batch of pages lie end to end, so that they too can have offsets.
bool joinsSequences(const Problem& problem) { return problem.paged && problem.offsets; }

int sequencesOf(const Problem& problem) {
  return problem.offsets && !problem.paged ? 1 : problem.shape.batch;
}

// Byte offsets in the copy. They are real numbers, as the bounds of dynamic shapes may give more
// than 64 bits hold.
struct Places {
  double k, kvOffsets, end;  // V comes first
};

Places placesOf(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  const double rowBytes = 2.0 * sequencesOf(problem) * shape.kvHeads * shape.kvLen;
  const auto aligned = [](double bytes) {
    return std::ceil(bytes / kWorkspaceAlignment) * kWorkspaceAlignment;
  };
  const double k = aligned(rowBytes * shape.vHeadSize);
  const double kvOffsets = k + aligned(rowBytes * shape.headSize * copiesK(problem));
  return {k, kvOffsets,
          kvOffsets + joinsSequences(problem) * (shape.batch + 1.0) * sizeof(int32_t)};
}

// If this holds for any of a node's shapes, it holds for the largest.
bool isWanted(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  const bool isNarrow = is16Bit(problem.type)
                            ? !is16Bit(problem.kvType)
                            : problem.kvType == DType::kInt8 &&
                                  std::max(shape.headSize, shape.vHeadSize) > kNarrowInt8HeadSize;
  return isNarrow && !problem.latent && !problem.treeMask && shape.outType == problem.type &&
         shape.qLen >= kLeastQueries &&
         std::max(shape.outScale, 1 / shape.outScale) <= kWidestOutScale;
}

// In rows of the copy.
Strides rowsOf(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  const int64_t head = int64_t{shape.kvLen} * (joinsSequences(problem) ? shape.batch : 1);
  return {problem.offsets ? 0 : shape.kvHeads * head, head, 1};
}

}  // namespace

bool isPossible(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  const double keys = 1.0 * sequencesOf(problem) * shape.kvLen;
  return isWanted(problem) && keys > 0 && shape.batch > 0 && keys * shape.kvHeads <= kMaxLength &&
         placesOf(problem).end <= problem.wideningBytes;
}

Problem widened(const Problem& problem) {
  Problem left = problem;
  AttentionShape& shape = left.shape;
  const Strides rows = rowsOf(problem);
  const auto stridesOf = [&](int size) {
    return Strides{rows.batch * size, rows.head * size, size};
  };
  left.kvType = copiesK(problem) ? problem.type : DType::kF16;
  shape.v = stridesOf(shape.vHeadSize);
  if (copiesK(problem)) shape.k = stridesOf(shape.headSize);
  shape.kvLen = static_cast<int32_t>(rows.head);
  shape.paging = {};
  left.paged = false;
  left.joinedPages = joinsSequences(problem);
  if (left.joinedPages) left.kvLengths = false;
  return left;
}

size_t workspaceBytes(const Problem& problem) {
  if (!isWanted(problem) || problem.wideningBytes == 0) return 0;
  return static_cast<size_t>(std::min<double>(placesOf(problem).end, problem.wideningBytes)) +
         2 * kWorkspaceAlignment;
}

double microseconds(const Problem& problem, const Device& device) {
  const double stored = 0.5 * rowBytesOf(problem.kvType, 2);  // bytes of a value
  return kLaunchMicroseconds + placesOf(problem).end * (1 + stored / 2) /
                                   (kMemoryBytesPerMicrosecond * device.multiprocessors);
}

Plan plan(const Variant& kernel, const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  const int blocks = sequencesOf(problem) * shape.kvHeads * ceilDiv(shape.kvLen, kWidenKeys);
  Plan plan{&kernel, static_cast<unsigned>(blocks), kWidenThreads};
  plan.parts = 1 + copiesK(problem);
  return plan;
}

AttentionBuffers bind(const Problem& problem, const AttentionBuffers& buffers,
                      WidenParams& params) {
  const AttentionShape& shape = problem.shape;
  const Places places = placesOf(problem);
  // The kernels' own workspace comes first.
  char* const copy =
      alignedWorkspace(buffers.workspace) +
      ceilDiv<size_t>(attentionWorkspaceBytes(problem), kWorkspaceAlignment) * kWorkspaceAlignment;
  const auto at = [&](double offset) { return copy + static_cast<size_t>(offset); };
  const auto bytes = [](const void* address) { return static_cast<const uint8_t*>(address); };
  params = {{bytes(buffers.v), bytes(buffers.scales.vBlocks), shape.v, shape.blocks.v, copy,
             Divisor::of(shape.vHeadSize / kWidenChunk)},
            {bytes(buffers.k), bytes(buffers.scales.kBlocks), shape.k, shape.blocks.k, at(places.k),
             Divisor::of(shape.headSize / kWidenChunk)},
            shape,
            buffers,
            joinsSequences(problem) ? reinterpret_cast<int32_t*>(at(places.kvOffsets)) : nullptr,
            rowsOf(problem),
            Divisor::of(ceilDiv(shape.kvLen, kWidenKeys)),
            Divisor::of(shape.kvHeads),
            problem.kvType,
            widened(problem).kvType};

  AttentionBuffers left = buffers;
  left.v = params.v.copy;
  if (copiesK(problem)) left.k = params.k.copy;
  left.pageTable = nullptr;
  if (joinsSequences(problem)) {
    left.kvOffsets = params.kvOffsets;
    left.kvLengths = nullptr;
  }
  return left;
}

}  // namespace fmha::widening
