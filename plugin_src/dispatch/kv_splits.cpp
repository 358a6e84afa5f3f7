#include "dispatch/kv_splits.h"

#include <algorithm>

#include "dispatch/cost.h"
#include "dispatch/family.h"

namespace fmha::gen {
namespace {

constexpr int kLeastKvTiles = 4;  // of a split

int64_t partialRowBytes(const AttentionShape& shape) {
  return (shape.vHeadSize + 2) * sizeOf(DType::kF32);
}

}  // namespace

int kvSplitsOf(const Tile& tile, const Problem& problem, const Device& device) {
  const AttentionShape& shape = problem.shape;
  const int64_t pairs = problem.batchHeads();
  if (problem.offsets || pairs == 0 || pairs > device.multiprocessors || shape.qLen == 0) return 0;
  // An engine keeps the workspace that it was built with, so this can only be the decode family's.
  const int64_t room = static_cast<int64_t>(decode::workspaceBytes(problem)) - kWorkspaceAlignment;
  const auto kvTiles =
      static_cast<int64_t>(Workload::of(problem).mostKvTiles(tile.rows, tile.keys));
  return static_cast<int>(std::min<int64_t>(
      {device.multiprocessors / (pairs * problem.queryTiles(tile.rows)), kvTiles / kLeastKvTiles,
       room / (pairs * shape.qLen * partialRowBytes(shape)), kMostKvSplits}));
}

CombineParams divertOutput(int splits, AttentionShape& shape, AttentionBuffers& buffers) {
  const int rows = shape.batch * shape.heads * shape.qLen;
  const int64_t matrix = int64_t{shape.qLen} * shape.vHeadSize;
  auto* partials = reinterpret_cast<float*>(alignedWorkspace(buffers.workspace));
  float* statistics = partials + int64_t{splits} * rows * shape.vHeadSize;
  const CombineParams params{partials,
                             statistics,
                             buffers.sinks,
                             buffers.out,
                             shape.out,
                             Divisor::of(shape.qLen),
                             Divisor::of(shape.heads),
                             rows,
                             splits,
                             shape.vHeadSize,
                             shape.scale,
                             shape.outType};
  shape.out = {shape.heads * matrix, matrix, shape.vHeadSize};
  buffers.out = partials;
  buffers.lse = statistics;
  buffers.sinks = nullptr;
  return params;
}

}  // namespace fmha::gen
