// A block reads the lengths, finds its share, reads the page table, and only then can ask for keys.
// Memory would idle for those microseconds. So the grid first fetches the first pages of every
// sequence into L2, whichever block will need them. Under programmatic dependent launch that
// happens while earlier kernels still run. L2 is coherent, so whatever they write stays right.
#pragma once

#include "kernels/decode/tile_scheduler.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/launch.cuh"

namespace fmha::decode {

// One warp has this, and each of its lanes takes one piece.
class FirstPages {
 public:
  // Starts the loads that fetch() needs.
  __device__ __forceinline__ void find([[maybe_unused]] const Params& params) {
#if __CUDA_ARCH__ >= 900
    const HeadStart& start = params.headStart;
    const AttentionBuffers& buffers = params.buffers;
    const int unit = threadIdx.x % 32 * gridDim.x + blockIdx.x;
    if (unit >= start.units) return;
    const int pages = start.pieces.divide(unit);
    const int index = start.batch.divide(pages), batch = pages - index * start.batch.value;
    const Paging& paging = params.shape.paging;
    piece_ = unit - pages * start.pieces.value;
    firstKey_ = index * paging.tokens.value;
    length_ = buffers.kvLengths != nullptr ? ptx::loadEarly(buffers.kvLengths + batch) : kMaxLength;
    entry_ = ptx::loadEarly(buffers.pageTable + int64_t{batch} * paging.perSequence + index);
#endif
  }

  // Only the first call fetches.
  __device__ __forceinline__ void fetch([[maybe_unused]] const Params& params) {
#if __CUDA_ARCH__ >= 900
    if (firstKey_ >= length_) return;
    length_ = 0;
    const HeadStart& start = params.headStart;
    const int page = min(max(entry_, 0), params.shape.paging.pages - 1);
    const HeadStart::Pool& pool = start.pools[piece_ >= start.piecesOfK];
    const int first = (piece_ - (piece_ >= start.piecesOfK ? start.piecesOfK : 0)) * kPieceBytes;
    const int bytes = min(pool.pageBytes - first, kPieceBytes);
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(
                     pool.data + int64_t{page} * pool.pageBytes + first),
                 "r"(bytes), "l"(ptx::cachePolicy(true)));
#endif
  }

 private:
  int piece_ = 0, firstKey_ = 0, length_ = 0, entry_ = 0;
};

// findShare() reads past L1, and TileScheduler::next() would wait for L2 again.
__device__ __forceinline__ void prefetchLengths(const AttentionShape& shape,
                                                const AttentionBuffers& buffers) {
  const int first = threadIdx.x * 8;  // of a sector
  if (first >= shape.batch) return;
  if (buffers.kvLengths != nullptr) ptx::prefetchToL1(buffers.kvLengths + first);
  if (buffers.qOffsets != nullptr) ptx::prefetchToL1(buffers.qOffsets + first);
}

// Waits for earlier kernels. Those that still run seldom write the lengths, so the share is found
// meanwhile, and again only if they have changed.
__device__ __forceinline__ TileScheduler findShare(const Params& params, const Role& role,
                                                   FirstPages& firstPages) {
  const auto await = [&] {
    firstPages.fetch(params);
    ptx::awaitEarlierKernels();
    prefetchTable(params.shape.paging, params.buffers.pageTable,
                  params.schedule.streamK ? 0 : role.split, params.shape.batch);
  };
  if (!params.schedule.guesses) {
    await();
    prefetchLengths(params.shape, params.buffers);
  }
  TileScheduler scheduler;
#pragma unroll 1
  for (bool guesses = params.schedule.guesses;; guesses = false) {
    Sequence seen{};
    scheduler.start(params, role.split, [&](int batch) {
      return seen = sequenceOf</*kEarly=*/true>(params.shape, params.buffers, batch);
    });
    if (!guesses) return scheduler;
    await();
    const int lane = threadIdx.x % 32, last = params.shape.batch - 1;
    const Sequence now = sequenceOf(params.shape, params.buffers, min(lane, last));
    if (__all_sync(~0u, lane > last || (now.qLen == seen.qLen && now.kvLen == seen.kvLen))) {
      return scheduler;
    }
  }
}

}  // namespace fmha::decode
