// Where a block receives its own rows from every rank of its split. Sending them costs one trip
// through the cluster, where reading them would cost two, and two barriers.
#pragma once

#include "kernels/decode/partial.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/matrix.cuh"

namespace fmha::decode {

// Every thread of the block calls open() and awaitCluster() for each segment.
class Inbox {
 public:
  __device__ __forceinline__ Inbox(const Schedule& schedule, int rank, const uint64_t& barrier,
                                   const void* messages)
      : ranks_(schedule.ranks),
        rank_(rank),
        barrier_(ptx::sharedAddress(&barrier)),
        messages_(static_cast<const char*>(messages)) {}

  // One thread calls this, once.
  __device__ __forceinline__ void prepare() const {
#if __CUDA_ARCH__ >= 900
    ptx::initBarrier(barrier_, 1);
    ptx::fenceNewBarriers();
#endif
  }

  __device__ __forceinline__ bool isUsed() const {
    return __CUDA_ARCH__ >= 900 && ranks_.value > 1;
  }

  // Tells the split that this block is ready for a segment's rows.
  __device__ __forceinline__ void open([[maybe_unused]] int rows) const {
#if __CUDA_ARCH__ >= 900
    if (!isUsed()) return;
    const int own = ranks_.divide(rows - rank_ + ranks_.value - 1);
    if (threadIdx.x == 0) ptx::arriveExpecting(barrier_, own * ranks_.value * kMessageBytes);
    __syncwarp();
    ptx::releaseInCluster();
#endif
  }

  __device__ __forceinline__ void awaitCluster() const {
#if __CUDA_ARCH__ >= 900
    if (isUsed()) ptx::waitInCluster();
#endif
  }

  // `kWarps` warps send `partialOf(row)` for every row. `parity` changes with each segment.
  template <int kWarps, typename PartialOf>
  __device__ __forceinline__ void exchange([[maybe_unused]] int rows, [[maybe_unused]] int warp,
                                           [[maybe_unused]] uint32_t parity,
                                           [[maybe_unused]] PartialOf partialOf) const {
#if __CUDA_ARCH__ >= 900
    if (!isUsed()) return;
#pragma unroll 1
    for (int row = warp; row < rows; row += kWarps) {
      const int first = ranks_.divide(row) * ranks_.value;
      const uint32_t to = ptx::sharedAddress(messages_) + (first + rank_) * kMessageBytes;
      partialOf(row).send(ptx::inBlock(to, row - first), ptx::inBlock(barrier_, row - first));
    }
    ptx::wait(barrier_, parity);
#endif
  }

  // The split's result for one of this block's rows.
  template <typename PartialOf>
  __device__ __forceinline__ Partial merge(int row, PartialOf partialOf) const {
    if (!isUsed()) return partialOf(row);
    return Partial::merge(ranks_.value, [&](int rank) {
      return Partial::receive(messages_ + (row - rank_ + rank) * kMessageBytes);
    });
  }

 private:
  const Divisor ranks_;
  const int rank_;
  const uint32_t barrier_;
  const char* const messages_;
};

}  // namespace fmha::decode
