// Plans and arguments for the kernels of kernels/decode.
#include <algorithm>
#include <new>

#include "base/error.h"
#include "dispatch/decode_cost.h"
#include "dispatch/family.h"
#include "dispatch/tensor_map.h"
#include "kernels/decode/config.h"

namespace fmha::decode {
namespace {

static_assert(kMaxBlocksThatSplit <= kCounters);

bool suits(const Tile& tile, const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  if (isLatent(tile) ? !problem.latent : shape.vHeadSize > tile.headSize) return false;
  if (int64_t{shape.qLen} * (shape.heads / shape.kvHeads) > kMaxLength) return false;
  // TMA loads whole panels, and needs a tensor to load from.
  const int columns = isLatent(tile) ? shape.headSize : shape.headSize | shape.vHeadSize;
  return !isWide(tile) || (columns % kPanel == 0 && shape.kvLen > 0 && shape.batch > 0);
}

int outerSizeOf(const Problem& problem) {
  return problem.paged ? problem.shape.paging.pages : problem.offsets ? 1 : problem.shape.batch;
}

Schedule scheduleOf(const Plan& plan, const Problem& problem, const Device& device,
                    uint32_t* counters) {
  const AttentionShape& shape = problem.shape;
  const Work work(*plan.variant, problem, device);
  const int overhead = work.overheadKvTiles(plan.split);
  Schedule schedule{};
  schedule.ranks = Divisor::of(plan.split.ranks);
  schedule.headSlices = Divisor::of(static_cast<int32_t>(work.headSlices));
  schedule.tiles = Divisor::of(work.tiles);
  schedule.parts = Divisor::of(work.parts);
  schedule.group = Divisor::of(shape.heads / shape.kvHeads);
  schedule.splits = Divisor::of(plan.split.count);
  schedule.streamK = work.isStreamK(plan.split);
  schedule.guesses = plan.early && schedule.streamK && shape.batch <= kMostGuessedSequences;
  schedule.margin = work.runs > 1 ? overhead / 2 : 0;
  schedule.leastShare = work.runs > 1 ? overhead : overhead / 4;
  schedule.multicast = plan.split.multicast;
  schedule.streams = work.tiles * work.parts <= 2;
  schedule.lastOuterIndex = outerSizeOf(problem) - 1;
  schedule.counters = counters;
  return schedule;
}

// The bytes of a page of K or V, if they are all that lies between two pages. Otherwise 0.
int densePageBytes(const Problem& problem, const Strides& strides, int size) {
  const AttentionShape& shape = problem.shape;
  const int64_t bytes =
      int64_t{shape.paging.tokens.value} * shape.kvHeads * rowBytesOf(problem.kvType, size);
  const bool dense = strides.batch * sizeOf(problem.kvType) == bytes && bytes <= kMaxLength;
  return dense ? static_cast<int>(bytes) : 0;
}

HeadStart headStartOf(const Plan& plan, const Problem& problem, const Device& device,
                      const AttentionBuffers& buffers) {
  const AttentionShape& shape = problem.shape;
  HeadStart start{};
  if (!problem.paged || shape.windowLeft >= 0 || shape.chunkSize > 0) return start;
  start.pools[0] = {static_cast<const char*>(buffers.k),
                    densePageBytes(problem, shape.k, shape.headSize)};
  start.pools[1] = {static_cast<const char*>(buffers.v),
                    problem.latent ? 0 : densePageBytes(problem, shape.v, shape.vHeadSize)};
  start.piecesOfK = ceilDiv(start.pools[0].pageBytes, kPieceBytes);
  const int pieces = start.piecesOfK + ceilDiv(start.pools[1].pageBytes, kPieceBytes);
  if (pieces == 0 || shape.batch == 0 || shape.paging.pages == 0) return start;
  start.pieces = Divisor::of(pieces);
  start.batch = Divisor::of(shape.batch);
  const double pages = std::min(Work(*plan.variant, problem, device).idleBytes(plan.split) /
                                    (start.pools[0].pageBytes + start.pools[1].pageBytes),
                                1.0 * shape.batch * shape.paging.perSequence);
  start.units = static_cast<int32_t>(pages * pieces);
  return start;
}

// See WideParams for the axes.
void encode(TensorMap& map, const Problem& problem, const void* data, const Strides& strides,
            int size, int tileSize) {
  const AttentionShape& shape = problem.shape;
  encodeMap(map, data, sizeOf(problem.kvType),
            {{kPanel, 1, kPanel},
             {problem.paged ? shape.paging.tokens.value : shape.kvLen, strides.token, kPageUnit},
             {size / kPanel, kPanel, tileSize / kPanel},
             {shape.kvHeads, strides.head, 1},
             {outerSizeOf(problem), strides.batch, 1}});
}

}  // namespace

std::optional<Plan> plan(const Variant& variant, const Problem& problem, const Device& device,
                         const Split& forced) {
  const Tile& tile = variant.tile;
  if (!suits(tile, problem)) return std::nullopt;
  const Work work(variant, problem, device);
  std::optional<Plan> best;
  for (const Split& split : forced.count > 0 ? std::vector{forced} : work.likelySplits()) {
    if (!work.allows(split)) continue;
    const double estimate = work.microseconds(split);
    if (best && best->microseconds <= estimate) continue;
    best = Plan{&variant,
                static_cast<unsigned>(work.headSlices * split.count * split.ranks),
                static_cast<unsigned>(tile.warps * 32),
                static_cast<unsigned>(sharedBytesOf(tile, split.ranks)),
                estimate,
                split};
  }
  return best;
}

void bind(const Plan& plan, const Problem& problem, const Device& device,
          const AttentionBuffers& buffers, uint32_t* counter, KernelArgument& argument) {
  static_assert(sizeof(WideParams) <= sizeof argument.bytes);
  const Tile& tile = plan.variant->tile;
  const AttentionShape& shape = problem.shape;
  Params params{scheduleOf(plan, problem, device, counter),
                headStartOf(plan, problem, device, buffers),
                buffers,
                shape,
                problem.type,
                shape.softcap > 0 || problem.bias || problem.alibi};
  if (!problem.paged) params.shape.paging.tokens = Divisor::of(2 * kMaxLength);
  if (params.schedule.streamK) params.buffers.workspace = alignedWorkspace(buffers.workspace);
  if (!isWide(tile)) {
    new (argument.bytes) Params{params};
    return;
  }
  WideParams& wide = *new (argument.bytes) WideParams{{}, {}, params};
  if (!usesTma(tile)) return;
  encode(wide.k, problem, buffers.k, shape.k, shape.headSize, tile.headSize);
  if (!isLatent(tile)) encode(wide.v, problem, buffers.v, shape.v, shape.vHeadSize, tile.vHeadSize);
}

size_t workspaceBytes(const Problem& problem) {
  if (problem.type == DType::kInt8 || problem.shape.kvLen <= kUnsplitKeys) return 0;
  return size_t{2} * kWorkspaceRows * (problem.shape.vHeadSize + kRowStatistics) * sizeof(float) +
         kWorkspaceAlignment;
}

}  // namespace fmha::decode
