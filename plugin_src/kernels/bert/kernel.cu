// Attention on mma.sync, for every GPU from Turing on. A block takes one tile of one head's
// queries. Every warp is both producer and consumer, and has 16 or 32 of the queries.
//
// clang-format off
//   load Q, and start the ring                      pipeline.cuh
//   for each KV tile that the block may see:        visibility.cuh
//     wait for K, and start the next copies
//     skip it if the warp sees none of its keys
//     S = Q x K'                                    products.cuh
//     modify and mask S                             score_mod.cuh
//     rescale O if a maximum rises far enough       softmax.cuh
//     P = 2^(S - maximum)
//     O += P x V
//   store O / sum of P                              epilogue.cuh
//
// All variants but those of shared_bias.cu take this loop, some with a difference:
//
//   Geometry::splits > 1  warps also share out each tile's keys, and merge their results at the end
//   Geometry::parts > 1   warps share out V's columns, and each of them computes S
//   INT8                  each P x V starts from zero, and is added to O in FP32
//   kFixedProbScale       with a prob_scale the loop runs twice, first for the sums alone
// clang-format on
#include "kernels/bert/epilogue.cuh"
#include "kernels/bert/pipeline.cuh"
#include "kernels/bert/score_mod.cuh"
#include "kernels/bert/visibility.cuh"
#include "kernels/common/carry.cuh"
#include "kernels/common/uncovered.cuh"
#include "kernels/ptx/launch.cuh"

namespace fmha::bert {

class Attention {
 public:
  __device__ __forceinline__ Attention(const Params& params, const Work& work)
      : params_(params),
        work_(work),
        pipeline_(params, work),
        visibility_(params, work),
        queries_(work),
        softmax_(params.shape) {}

  __device__ __forceinline__ void run() {
    pipeline_.start(visibility_.firstKey(), visibility_.endKey());
    visibility_.refine();
    // A probability can be rounded to multiples of prob_scale only once its row's sum is known.
    bool sumsOnly = (kTile.options & kFixedProbScale) && params_.shape.probScale > 0;
    while (true) {
      sweep(sumsOnly);
      if (!sumsOnly) break;
      sumsOnly = false;
      pipeline_.start(visibility_.firstKey(), visibility_.endKey());
      softmax_.startSecondPass(params_.shape.probScale, sinkOf(params_, work_));
    }
    finish(output_);
  }

 private:
  static constexpr int kScoreTiles = kGeometry.warpKeys / 8;
  static constexpr uint32_t kInterval = accumulationInterval(kTile.type);

  using Carries = Carry<4 * kOutTiles>[kRowTiles];

  // Moves the result so far to the carries. After the last interval, takes the total back.
  __device__ __forceinline__ void endInterval(Carries& carries, bool areFilled, bool isLast) {
    unrolled<kRowTiles>([&](int m) {
      float* maxima = softmax_.maximum + 2 * m;
      float sums[2] = {softmax_.sumOf(2 * m), softmax_.sumOf(2 * m + 1)};
      carries[m].take(areFilled, output_.values[m], maxima, sums, softmax_.toLog2);
      maxima[0] = maxima[1] = -FLT_MAX;
      if (isLast) carries[m].give(output_.values[m], maxima, sums);
      softmax_.sumOf(2 * m) = sums[0];
      softmax_.sumOf(2 * m + 1) = sums[1];
    });
    softmax_.subtractFirst = true;  // as at the start: a fused product with -FLT_MAX may overflow
  }

  __device__ __forceinline__ void sweep(bool sumsOnly) {
    Carries carries;
    bool carried = false;
    const int end = visibility_.endKey();
    int key = visibility_.firstKey();
    if (key < end) {
      pipeline_.awaitKeys(key, end);
      queries_.hold();
      FMHA_ROLLED
      while (true) {
        const int warpKey = key + work_.split * kGeometry.warpKeys;
        const MaskTileState state = visibility_.stateOf(warpKey);
        if (state == kTileHidden) {
          pipeline_.awaitValues(key, end);
        } else if ((kTile.options & kHalfKvTiles) &&
                   visibility_.warpEndKey() - warpKey <= kGeometry.warpKeys / 2) {
          attend<(kTile.options & kHalfKvTiles) ? kScoreTiles / 2 : kScoreTiles>(key, true,
                                                                                 sumsOnly);
        } else {
          attend<kScoreTiles>(key, state == kTileMixed, sumsOnly);
        }
        key += kTile.keys;
        if (key >= end) break;
        if (hasCarry(kTile) && __builtin_expect(key % kInterval < kTile.keys, false)) {
          endInterval(carries, carried, /*isLast=*/false);
          carried = true;
        }
        pipeline_.awaitKeys(key, end);
      }
    }
    if (__builtin_expect(carried, false)) endInterval(carries, carried, /*isLast=*/true);
    pipeline_.drain();
  }

  template <int kTiles>
  __device__ __forceinline__ void attend(int key, bool mixed, bool sumsOnly) {
    const int skipped = work_.split * kGeometry.warpKeys;
    Fragment<kTiles> scores;
    queries_.score(scores, pipeline_.keyTile() + skipped * kRowBytes);
    pipeline_.awaitValues(key, visibility_.endKey());
    if constexpr (kTile.scoreMod) modifyScores(scores, params_, work_, key + skipped);
    if (mixed) visibility_.hide(scores, key + skipped);

    const int values = pipeline_.valueTile() + skipped * kRowBytes + work_.firstByte;
    RowValues rescale;
    const bool raised = softmax_.raise(scores, rescale);
    if constexpr (kInt8) {
      softmax_.exponentiate(scores);
      if (!sumsOnly) addInt8Values(output_, softmax_.roundedSums, scores, rescale, values);
    } else {
      // Without masks the first KV tile is that of key 0, and has nothing to rescale.
      if (raised && (kAllMasks || key != 0)) {
        const auto apply = [&](float& value, int row, int) { value *= rescale[row]; };
        output_.each(apply);
        softmax_.roundedSums.each(apply);
      }
      softmax_.exponentiate(scores);
      addValues(output_, softmax_.roundedSums, scores, values);
    }
  }

  template <int kTiles>
  __device__ __forceinline__ void finish(Fragment<kTiles>& output) {
    if constexpr (kTiles == kShareTiles) {
      if (work_.warpRow() < work_.sequence.qLen) writeOutput(output, softmax_, params_, work_);
    } else {
      Fragment<kShareTiles> merged = mergeSplits(output, softmax_, work_);
      finish(merged);
    }
  }

  const Params& params_;
  const Work& work_;
  Pipeline pipeline_;
  Visibility visibility_;
  Queries queries_;
  Softmax softmax_;
  Output output_{};
};

extern "C" __global__ __launch_bounds__(kGeometry.threads, kGeometry.residentBlocks) void FMHA_NAME(
    const __grid_constant__ Params params) {
  ptx::awaitEarlierKernels();
  const auto clearUncovered = [&] {
    clearUncoveredRows(params.shape, params.buffers, kTile.type, threadIdx.x, kGeometry.threads);
  };
  if (kAlwaysOffsets ? params.shape.batch == 0 : kAllMasks && params.buffers.qOffsets != nullptr) {
    clearUncovered();
    if (params.shape.batch == 0) return;
  }
  const Work work = locateWork(params);
  // Here its loads run beside the last ones of locateWork(), but the large tiles would spill.
  if (kAlwaysOffsets) clearUncovered();
  if (work.empty()) return;
  loadQueries(params, work);
  Attention(params, work).run();
}

}  // namespace fmha::bert
