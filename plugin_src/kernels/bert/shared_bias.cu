// Attention over many short sequences that share a bias, such as the windows of an image. Reading
// the bias would take longer than all else, so a block keeps that of one head in registers, and
// strides through the batch. A sequence is one tile of queries and one KV tile.
//
// clang-format off
//   start the ring, whose stages each hold Q, K and V of a sequence
//   load the bias, with -inf past the last key
//   for each of the block's sequences:
//     wait for its stage, and refill the one before
//     P = softmax of Q x K' + bias
//     store P x V
// clang-format on
#include "kernels/bert/epilogue.cuh"
#include "kernels/bert/pipeline.cuh"
#include "kernels/bert/score_mod.cuh"
#include "kernels/ptx/launch.cuh"

namespace fmha::bert {

using Scores = Fragment<kTile.keys / 8>;

constexpr int kValuesStart = kGeometry.ringStart + kGeometry.tileBytes;
constexpr int kStageBytes = sequenceBytes(kGeometry);
static_assert(kGeometry.splits == 1 && kGeometry.parts == 1 && kTile.stages > 1 && !kInt8);

__device__ __forceinline__ void request(const Params& params, const Work& work, int batch,
                                        int stage) {
  const AttentionShape& shape = params.shape;
  const AttentionBuffers& buffers = params.buffers;
  if (batch < shape.batch) {
    Transfer<kTile.rows>().start(Source(buffers.q, shape.q, batch, work.head, 0, shape.headSize), 0,
                                 shape.qLen, stage);
    Transfer<kTile.keys>().start(Source(buffers.k, shape.k, batch, work.kvHead, 0, shape.headSize),
                                 0, shape.kvLen, stage + kGeometry.ringStart);
    Transfer<kTile.keys>().start(Source(buffers.v, shape.v, batch, work.kvHead, 0, shape.vHeadSize),
                                 0, shape.kvLen, stage + kValuesStart);
  }
  ptx::commitCopies();
}

__device__ __forceinline__ Scores biasOf(const Params& params, const Work& work) {
  Scores bias{};
  if (params.shape.biasType == DType::kF32) {
    addBias<float>(bias, 0, params, work, 0);
  } else {
    addBias<uint16_t>(bias, 0, params, work, 0);
  }
  bias.each([&](float& value, int, int column) {
    if (laneColumn() + column >= params.shape.kvLen) value = -ptx::kInfinity;
  });
  return bias;
}

__device__ __forceinline__ void attend(const Params& params, const Work& work, Scores& bias,
                                       int stage) {
  Scores scores;
  Queries(work, stage).score(scores, stage + kGeometry.ringStart);
  scores.each([&](float& score, int row, int column) {
    score = fmaf(score, params.shape.scale, bias.pair(row, column / 8)[column % 2]);
  });
  Softmax softmax(params.shape);
  RowValues rescale;
  softmax.raise(scores, rescale);
  softmax.exponentiate(scores);
  Output output{};
  addValues(output, softmax.roundedSums, scores, stage + kValuesStart);
  writeOutput(output, softmax, params, work, stage);
}

extern "C" __global__ __launch_bounds__(kGeometry.threads, kGeometry.residentBlocks) void FMHA_NAME(
    const __grid_constant__ Params params) {
  ptx::awaitEarlierKernels();
  Work work = locateWork(params);
  const int step = params.heads.divide(gridDim.x);
  unrolled<kTile.stages - 1>(
      [&](int n) { request(params, work, work.batch + n * step, n * kStageBytes); });
  Scores bias = biasOf(params, work);
  int freed = (kTile.stages - 1) * kStageBytes;
  FMHA_ROLLED
  for (; work.batch < params.shape.batch; work.batch += step) {
    const int stage = freed == (kTile.stages - 1) * kStageBytes ? 0 : freed + kStageBytes;
    ptx::waitCopies<kTile.stages - 2>();
    __syncthreads();
    request(params, work, work.batch + (kTile.stages - 1) * step, freed);
    if (work.warpRow() < params.shape.qLen) attend(params, work, bias, stage);
    freed = stage;
  }
}

}  // namespace fmha::bert
