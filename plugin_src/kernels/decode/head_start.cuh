// A block reads the lengths, finds its share, reads the page table, and only then can ask for keys.
// Memory would idle for those microseconds. So the grid first fetches the first pages of every
// sequence into L2, whichever block will need them. Under programmatic dependent launch that
// happens while earlier kernels still run. L2 is coherent, so whatever they write stays right.
#pragma once

#include "kernels/decode/tile_scheduler.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/launch.cuh"

namespace fmha::decode {

// A whole warp calls this, and each lane takes one piece. It does so both before and after it waits
// for earlier kernels, and only one of the calls fetches.
template <bool kEarly>
__device__ __forceinline__ void fetchFirstPages([[maybe_unused]] const Params& params) {
#if __CUDA_ARCH__ >= 900
  const HeadStart& start = params.headStart;
  const AttentionBuffers& buffers = params.buffers;
  const int unit = threadIdx.x % 32 * gridDim.x + blockIdx.x;
  if (start.early != kEarly || unit >= start.units) return;
  const auto load = [](const int32_t* at) { return kEarly ? ptx::loadEarly(at) : __ldg(at); };
  const int pages = start.pieces.divide(unit), piece = unit - pages * start.pieces.value;
  const int index = start.batch.divide(pages), batch = pages - index * start.batch.value;
  const Paging& paging = params.shape.paging;
  const int length = buffers.kvLengths != nullptr ? load(buffers.kvLengths + batch) : kMaxLength;
  const int entry = load(buffers.pageTable + int64_t{batch} * paging.perSequence + index);
  const int page = min(max(entry, 0), paging.pages - 1);
  const HeadStart::Pool& pool = start.pools[piece >= start.piecesOfK];
  const int first = (piece - (piece >= start.piecesOfK ? start.piecesOfK : 0)) * kPieceBytes;
  const int bytes = min(pool.pageBytes - first, kPieceBytes);
  if (index * paging.tokens.value >= length) return;
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(
                   pool.data + int64_t{page} * pool.pageBytes + first),
               "r"(bytes), "l"(ptx::cachePolicy(true)));
#endif
}

}  // namespace fmha::decode
