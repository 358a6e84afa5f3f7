// The constants of the cost models that timings decide. They describe an H100; other GPUs differ in
// all of them, but rank the kernels alike. scripts/cost_model/fit.py reads and writes this file, so
// each is a positive number on one line. A Factor, a Share and an Exponent have no unit.
#pragma once

// clang-format off
namespace fmha {

// Of the bert and gen families.
constexpr double kMemoryBytesPerClock = 17.3;  // for each multiprocessor, beside other work
constexpr double kOverlapExponent = 1.76;  // see jointTime()
constexpr double kPackedLongestFactor = 2.73;  // on a packed batch's mean length, for its longest

}  // namespace fmha

namespace fmha::bert {

constexpr double kMmaClocks = 8.35;  // for each mma.sync of a warp
constexpr double kScoreClocks = 2.76;  // for the softmax of each score of a thread
constexpr double kExactSumFactor = 6.19;  // on those, with score modification or lse
constexpr double kSoftcapFactor = 0.633;  // on that, with a soft cap and no bias
constexpr double kInt8Factor = 1.57;  // on those, in INT8
constexpr double kKvTileClocks = 183;  // of a warp's other instructions for each KV tile
constexpr double kKvTileLatencyClocks = 42.3;  // for each KV tile; other blocks hide them
constexpr double kBlockClocks = 76.8;  // of a warp's prologue and epilogue
constexpr double kBlockLatencyClocks = 3260;  // for each block; other blocks hide them
constexpr double kMaskClocks = 712;  // of a warp, in variants that have every mask
constexpr double kMergeClocks = 92.1;  // of a warp, where warps split the keys
constexpr double kLoadBytesPerClock = 57.8;  // into one multiprocessor
// With packed sequences.
constexpr double kPackedKvTileFactor = 0.906;  // on a warp's KV tile
constexpr double kPackedEndsFactor = 0.151;  // on a warp's prologue and epilogue
constexpr double kPackedLoadFactor = 1.43;  // on the bytes of the rows that are present
constexpr double kPackedOverhangShare = 0.959;  // of the longest sequence's further KV tiles

}  // namespace fmha::bert

namespace fmha::gen {

constexpr double kLaunchClocks = 7290;
constexpr double kLaunchClocksPerWarp = 40.5;  // for each consumer warp
constexpr double kCombineClocks = 5790;  // for the launch that merges KV splits
// A consumer's KV tile takes a Share of its MMAs and softmax, which overlap, and further Clocks.
constexpr double kLazyShare = 0.533;  // with lazy rescaling
constexpr double kLazyKvTileClocks = 56.8;
constexpr double kExactShare = 0.255;  // with an exact running maximum
constexpr double kExactKvTileClocks = 477;
constexpr double kLeastMmaFactor = 1.02;  // on the MMAs alone: a floor for those two
constexpr double kQkFirstShare = 0.58;  // with lazy rescaling and Q x K before P x V
constexpr double kQkFirstKvTileClocks = 13.4;
constexpr double kPresetClocks = 90;  // more in INT8, where Q x K then waits for its preset
constexpr double kPromotedKvTileClocks = 445;  // with both products in 8 bits
constexpr double kScoreModFactor = 1.83;  // on the softmax, with score modification
constexpr double kTmaBiasFactor = 1.64;  // instead, with a bias that TMA loads
constexpr double kSoftcapFactor = 1.48;  // on either, with a soft cap
constexpr double kNoBiasFactor = 1.79;  // instead, in variants that take no bias
constexpr double kExactSumFactor = 1.19;  // on the softmax, with lazy rescaling and lse
constexpr double kInt8Factor = 1.04;  // on the softmax, in INT8
constexpr double kFp8WideningFactor = 1.49;  // on a KV tile of an FP8 cache that the kernel widens
constexpr double kFp4WideningFactor = 1.86;  // likewise, of an FP4 cache
constexpr double kInt8WideningFactor = 1.18;  // likewise, of INT8's V above 64 columns
constexpr double kBiasCopyClocks = 502;  // for each KV tile, if consumers load the bias
constexpr double kMaskShare = 0.356;  // of one softmax, for each query tile that has a mask
constexpr double kDiagonalShare = 0.762;  // likewise, for each KV tile that a causal mask cuts
constexpr double kEpilogueClocksPerColumn = 2.5;  // of a query tile's output
constexpr double kTmaRowClocks = 0.712;  // for TMA to move one row of a panel
constexpr double kTmaShortRowClocks = 1.83;  // likewise, if the head does not fill its panels
constexpr double kTmaZeroRowClocks = 2.26;  // likewise, to fill it with zeros
constexpr double kSchedulerKvTileClocks = 537;  // for the tile scheduler to publish one
constexpr double kSchedulerReadClocks = 673;  // for each of its reads of global memory
constexpr double kUnevenTailShare = 0.419;  // of a query tile: how unevenly the blocks end
// With packed sequences.
constexpr double kPackedLaunchClocks = 5380;  // to find the first query tile, and end unevenly
constexpr double kPackedEmptyKvTiles = 0.801;  // of a query tile, which its consumers skip
constexpr double kPackedKvTileClocks = 69.2;  // more for each KV tile; other consumers hide them

}  // namespace fmha::gen

namespace fmha::decode {

constexpr double kLaunchMicroseconds = 3.78;
constexpr double kMainLoopExponent = 6;  // for jointTime()
constexpr double kUnevenQueriesMicroseconds = 4;  // if packed sequences have many queries each
constexpr double kUnhiddenMicroseconds = 3.97;  // of a context kernel's work, beside its reading
constexpr double kContextReadingFactor = 1.14;  // on that reading
constexpr double kBiasRowMicroseconds = 0.215;  // in each KV tile, for each row of a lane
// For each multiprocessor.
constexpr double kL2BytesPerMicrosecond = 49300;
constexpr double kLockstepL2Factor = 1.75;  // on that, if L2 serves equal requests together
constexpr double kLoadBytesPerMicrosecond = 89700;  // the most that one takes in
constexpr double kBunchedLoadFactor = 1.46;  // on the time of loads, if few blocks share a path
// One warp's KV tile in the narrow kernel.
constexpr double kNarrowKvTileMicroseconds = 0.19;
constexpr double kNarrowMicrosecondsPerColumn = 0.00125;  // of K and V
constexpr double kNarrowMicrosecondsPerRow = 0.0133;
constexpr double kNarrowFp4Factor = 1.43;  // on their sum
// The narrow kernel's prologue and epilogue, for each sequence of a block.
constexpr double kNarrowEndsMicrosecondsPerWarp = 0.0969;
constexpr double kNarrowEndsMicrosecondsPerRow = 0.108;
constexpr double kNarrowEndsMicrosecondsPerColumn = 0.00381;  // to convert a wide head's Q
constexpr double kNarrowClusterMicroseconds = 0.352;  // to merge the ranks
constexpr double kNarrowClusterMicrosecondsPerRank = 0.0352;
constexpr double kNarrowRestartMicroseconds = 0.24;  // for the first loads of each further sequence
// A block's KV tile in the wide kernel.
constexpr double kWideKvTileMicroseconds = 0.583;
constexpr double kWideTmaMicrosecondsPerColumn = 0.0014;  // of K
constexpr double kWideFp8MicrosecondsPerColumn = 0.00282;  // instead, to widen FP8
constexpr double kWideFp4MicrosecondsPerColumn = 0.00373;  // instead, to widen FP4
// The wide kernel's prologue and epilogue, for each sequence of a block.
constexpr double kWideEndsMicroseconds = 1.57;
constexpr double kWideFillStages = 1.68;  // that all blocks load before the first MMA
constexpr double kWideStoreBytesPerMicrosecond = 61900;  // of a block's FP32 output
constexpr double kWideClusterMicroseconds = 0.886;  // to merge the ranks
constexpr double kWideClusterBytesPerMicrosecond = 132000;
constexpr double kWideMulticastMicroseconds = 0.121;
// To combine the KV splits of one sequence through the workspace.
constexpr double kCombineMicroseconds = 1.74;
constexpr double kCombineMicrosecondsPerSplit = 0.0314;
constexpr double kCombineBytesPerMicrosecond = 42000;

}  // namespace fmha::decode

namespace fmha::widening {

constexpr double kLaunchMicroseconds = 1.8;

}  // namespace fmha::widening

namespace fmha::gemm {

constexpr double kLaunchMicroseconds = 2.55;
constexpr double kMulticastLaunchMicroseconds = 0.293;
constexpr double kLoadBytesPerMicrosecond = 122000;  // the most that one multiprocessor takes in
// One K tile. A narrow tile is bound by the latency of its MMAs, and a wide one by their rate.
constexpr double kNarrowKTileMicroseconds = 0.123;
constexpr double kNarrowMicrosecondsPerToken = 0.000519;
constexpr double kNarrowScaledMicrosecondsPerToken = 0.00177;  // instead, with block scales
constexpr double kWideKTileMicroseconds = 0.0303;
constexpr double kWideMicrosecondsPerToken = 0.00214;
constexpr double kWideScaledKTileMicroseconds = 0.0499;  // more, with block scales
constexpr double kWideMulticastFactor = 0.999;  // on their sum
// The prologue and epilogue of one output tile.
constexpr double kEndsMicroseconds = 0.41;
constexpr double kNarrowEndsMicrosecondsPerToken = 0.00896;
constexpr double kWideEndsMicrosecondsPerToken = 0.00445;
constexpr double kScaledEndsMicroseconds = 0.33;  // to read the first block scales
constexpr double kRaggedEndsMicroseconds = 0.355;  // to find the tile among the offsets
constexpr double kSplitKMicroseconds = 1.11;  // to add up the ranks' shares
constexpr double kSplitKMicrosecondsPerToken = 0.00411;

}  // namespace fmha::gemm
// clang-format on
