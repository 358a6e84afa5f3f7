// Brings Q, and then K and V tile by tile, into shared memory. All threads copy. Rows past a
// sequence's end and columns past the head size are never read; they become zeros.
#pragma once

#include "kernels/bert/shared.cuh"
#include "kernels/bert/work.cuh"
#include "kernels/common/pages.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace fmha::bert {

constexpr int kRowChunks = kGeometry.rowBytes / kChunkBytes;
// The rows that the block copies at once: if possible, whole periods of placeOf().
constexpr int kRowsInReach = kGeometry.threads / kRowChunks;
constexpr int kPassRows = kRowsInReach < 16 ? kRowsInReach : kRowsInReach / 8 * 8;

// One thread's column of chunks in one head of a tensor.
class Source {
 public:
  __device__ __forceinline__ Source(const void* tensor, const Strides& strides, int batch, int head,
                                    int firstToken, int headSize)
      : address_(rowAddress(static_cast<const char*>(tensor) + column(), strides, batch, head,
                            firstToken + row())),
        stride_(strides.token),
        inside_(column() < headSize * kElementBytes) {}

  // Calls copy(pass, offset in the tile, address, present) for the thread's part of kRows rows.
  template <int kRows, typename Copy>
  __device__ __forceinline__ void each(int first, int end, Copy copy) const {
    const char* address = advance(address_, first, stride_);
    const int rowsLeft = inside_ ? end - first - row() : 0;
    eachSlot<kRows>([&](int pass, int offset) {
      copy(pass, offset, advance(address, pass * kPassRows, stride_), pass * kPassRows < rowsLeft);
    });
  }

  template <int kRows, typename Visit>
  static __device__ __forceinline__ void eachSlot(Visit visit) {
    if (kPassRows * kRowChunks < kGeometry.threads && row() >= kPassRows) return;
    FMHA_UNROLL
    for (int pass = 0; pass * kPassRows < kRows; ++pass) {
      const int passRow = pass * kPassRows;
      if (passRow + kPassRows <= kRows || passRow + row() < kRows) {
        visit(pass, moved(placeOf(passRow % 8 + row(), column()), passRow / 8 * 8, 0));
      }
    }
  }

 protected:
  static __device__ __forceinline__ int row() { return threadIdx.x / kRowChunks; }
  static __device__ __forceinline__ int column() { return threadIdx.x % kRowChunks * kChunkBytes; }

  const char* address_;
  int64_t stride_;
  bool inside_;
};

// The same for K or V, which may lie in pages.
class KeySource : public Source {
 public:
  __device__ __forceinline__ KeySource(const Params& params, const Work& work, const void* tensor,
                                       const Strides& strides, int headSize)
      : Source(tensor, strides, isPaged(params) ? 0 : work.batch, work.kvHead,
               isPaged(params) ? -row() : work.sequence.kvStart, headSize),
        params_(params),
        work_(work),
        strides_(strides) {}

  template <int kRows, typename Copy>
  __device__ __forceinline__ void each(int first, int end, Copy copy) const {
    if (!isPaged(params_)) return Source::each<kRows>(first, end, copy);
    const Paging& paging = params_.shape.paging;
    eachSlot<kRows>([&](int pass, int offset) {
      const int wanted = first + pass * kPassRows + row(), key = min(wanted, end - 1);
      const int page = pageOf(paging, params_.buffers.pageTable, work_.index, key);
      const char* address = advance(address_, page, strides_.batch);
      copy(pass, offset, advance(address, tokenInPage(paging, key), stride_),
           inside_ && wanted < end);
    });
  }

 private:
  static __device__ __forceinline__ bool isPaged(const Params& params) {
    return hasPages(kTile) && params.buffers.pageTable != nullptr;
  }

  const Params& params_;
  const Work& work_;
  const Strides& strides_;
};

#if __CUDA_ARCH__ >= 800

template <int kRows>
struct Transfer {
  template <typename From>
  __device__ __forceinline__ void start(const From& source, int first, int end, int tile) {
    source.template each<kRows>(first, end,
                                [&](int, int offset, const char* address, bool present) {
                                  ptx::copyAsync(sharedAddress(tile + offset), address, present);
                                });
  }
  __device__ __forceinline__ void land(int) {}
  __device__ __forceinline__ void commit() { ptx::commitCopies(); }
  template <int kPending>
  __device__ __forceinline__ void wait() {
    ptx::waitCopies<kPending>();
  }
};

#else

// Turing has no asynchronous copy. While the warps compute, a tile waits in registers if it fits.
template <int kRows>
struct Transfer {
  static_assert(kTile.stages == 1);
  static constexpr int kPasses = (kRows + kPassRows - 1) / kPassRows;
  static constexpr bool kWaits = kPasses + kOutTiles <= 24;
  uint4 chunks[kPasses];

  template <typename From>
  __device__ __forceinline__ void start(const From& source, int first, int end, int tile) {
    constexpr int kAtOnce = kWaits ? kRows : 16;
    FMHA_ROLLED
    for (int row = 0; row < kRows; row += kAtOnce) {
      const auto copy = [&](int pass, int offset, const char* address, bool present) {
        chunks[pass] = present ? __ldg(reinterpret_cast<const uint4*>(address)) : uint4{};
        if (!kWaits) sharedAt<uint4>(tile + row * kRowBytes + offset) = chunks[pass];
      };
      source.template each<kAtOnce>(first + row, end, copy);
    }
  }
  __device__ __forceinline__ void land(int tile) {
    if (!kWaits) return;
    Source::eachSlot<kRows>(
        [&](int pass, int offset) { sharedAt<uint4>(tile + offset) = chunks[pass]; });
  }
  __device__ __forceinline__ void commit() {}
  template <int kPending>
  __device__ __forceinline__ void wait() {}
};

#endif

// The first wait for keys also covers these.
__device__ __forceinline__ void loadQueries(const Params& params, const Work& work) {
  const Source source(params.buffers.q, params.shape.q, work.batch, work.head,
                      work.sequence.qStart + work.firstRow, params.shape.headSize);
  Transfer<kTile.rows> transfer;
  transfer.start(source, 0, work.sequence.qLen - work.firstRow, 0);
  transfer.land(0);
}

// Every warp calls awaitKeys() and then awaitValues() for each KV tile. Each barrier both publishes
// a tile and shows that all warps have left the buffer that is refilled right after it. With one
// stage, V loads under Q x K and the next K under P x V; with more, one barrier serves a KV tile.
class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(const Params& params, const Work& work)
      : keys_(params, work, params.buffers.k, params.shape.k, params.shape.headSize),
        values_(params, work, params.buffers.v, params.shape.v, params.shape.vHeadSize) {}

  // The ring must be idle. `end` may shrink from one call to the next.
  __device__ __forceinline__ void start(int key, int end) {
    if constexpr (kTile.stages == 1) {
      request(keys_, key, end, keyTile());
      transfer_.commit();
    } else {
      FMHA_UNROLL
      for (int stage = 0; stage < kTile.stages - 1; ++stage) {
        requestStage(key + stage * kTile.keys, end, stage * kStageBytes);
      }
      stage_ = (kTile.stages - 1) * kStageBytes;
    }
  }

  __device__ __forceinline__ void awaitKeys(int key, int end) {
    if constexpr (kTile.stages == 1) {
      exchange(keyTile(), values_, key, end, valueTile());
    } else {
      transfer_.wait<kTile.stages - 2>();
      meet();
      requestStage(key + (kTile.stages - 1) * kTile.keys, end, stage_);
      stage_ = stage_ == (kTile.stages - 1) * kStageBytes ? 0 : stage_ + kStageBytes;
    }
  }

  __device__ __forceinline__ void awaitValues(int key, int end) {
    if constexpr (kTile.stages == 1) exchange(valueTile(), keys_, key + kTile.keys, end, keyTile());
  }

  // After this no copy is in flight and no warp reads Q, K or V.
  __device__ __forceinline__ void drain() {
    transfer_.wait<0>();
    meet();
  }

  __device__ __forceinline__ int keyTile() const { return kGeometry.ringStart + stage_; }
  __device__ __forceinline__ int valueTile() const { return keyTile() + kGeometry.tileBytes; }

 private:
  static constexpr int kStageBytes = 2 * kGeometry.tileBytes;

  // Unlike __syncthreads(), this may be reached from a different branch by each warp.
  static __device__ __forceinline__ void meet() { __barrier_sync(0); }

  __device__ __forceinline__ void request(const KeySource& source, int key, int end, int tile) {
    if (key < end) transfer_.start(source, key, end, kGeometry.parts > 1 ? unhoisted(tile) : tile);
  }

  __device__ __forceinline__ void requestStage(int key, int end, int stage) {
    request(keys_, key, end, kGeometry.ringStart + stage);
    request(values_, key, end, kGeometry.ringStart + stage + kGeometry.tileBytes);
    transfer_.commit();
  }

  __device__ __forceinline__ void exchange(int arriving, const KeySource& next, int key, int end,
                                           int freed) {
    transfer_.land(arriving);
    drain();
    request(next, key, end, freed);
    transfer_.commit();
  }

  KeySource keys_, values_;
  Transfer<kTile.keys> transfer_;
  int stage_ = 0;  // in bytes
};

}  // namespace fmha::bert
