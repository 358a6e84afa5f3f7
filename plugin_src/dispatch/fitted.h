// The constants of the cost models that timings decide. They describe an H100; other GPUs differ in
// all of them, but rank the kernels alike. scripts/cost_model/fit.py reads and writes this file, so
// each is a positive number on one line. A Factor, a Share and an Exponent have no unit.
#pragma once

// clang-format off
namespace fmha {

// Of the bert and gen families.
constexpr double kMemoryBytesPerClock = 13.2;  // for each multiprocessor, beside other work
constexpr double kOverlapExponent = 2.23;  // see jointTime()
constexpr double kPackedLongestFactor = 2.54;  // on a packed batch's mean length, for its longest

}  // namespace fmha

namespace fmha::bert {

constexpr double kMmaClocks = 6.85;  // for each mma.sync of a warp
constexpr double kScoreClocks = 4.58;  // for the softmax of each score of a thread
constexpr double kExactSumFactor = 5.56;  // on those, with score modification or lse
constexpr double kInt8Factor = 1.17;  // on those, in INT8
constexpr double kKvTileClocks = 155;  // of a warp's other instructions for each KV tile
constexpr double kKvTileLatencyClocks = 110;  // for each KV tile; other blocks hide them
constexpr double kBlockClocks = 383;  // of a warp's prologue and epilogue
constexpr double kBlockLatencyClocks = 3150;  // for each block; other blocks hide them
constexpr double kMaskClocks = 370;  // of a warp, in variants that have every mask
constexpr double kMergeClocks = 52.4;  // of a warp, where warps split the keys
constexpr double kLoadBytesPerClock = 35;  // into one multiprocessor
// With packed sequences.
constexpr double kPackedKvTileFactor = 0.883;  // on a warp's KV tile
constexpr double kPackedEndsFactor = 0.428;  // on a warp's prologue and epilogue
constexpr double kPackedLoadFactor = 0.854;  // on the bytes of the rows that are present
constexpr double kPackedOverhangShare = 0.757;  // of the longest sequence's further KV tiles

}  // namespace fmha::bert

namespace fmha::gen {

constexpr double kLaunchClocks = 6100;
constexpr double kLaunchClocksPerWarp = 75.8;  // for each consumer warp
// A consumer's KV tile takes a Share of its MMAs and softmax, which overlap, and further Clocks.
constexpr double kLazyShare = 0.558;  // with lazy rescaling
constexpr double kLazyKvTileClocks = 80.4;
constexpr double kExactShare = 0.463;  // with an exact running maximum
constexpr double kExactKvTileClocks = 364;
constexpr double kLeastMmaFactor = 1.04;  // on the MMAs alone: a floor for those two
constexpr double kQkFirstShare = 0.6;  // with lazy rescaling and Q x K before P x V
constexpr double kQkFirstKvTileClocks = 17.1;
constexpr double kPromotedKvTileClocks = 600;  // with both products in 8 bits
constexpr double kScoreModFactor = 3.68;  // on the softmax, with score modification
constexpr double kTmaBiasFactor = 2.38;  // instead, with a bias that TMA loads
constexpr double kNoBiasFactor = 2;  // instead, in variants that take no bias
constexpr double kExactSumFactor = 1.2;  // on the softmax, with lazy rescaling and lse
constexpr double kInt8Factor = 1.19;  // on the softmax, in INT8
constexpr double kBiasCopyClocks = 130;  // for each KV tile, if consumers load the bias
constexpr double kMaskShare = 0.399;  // of one softmax, for each query tile that has a mask
constexpr double kEpilogueClocksPerColumn = 3.63;  // of a query tile's output
constexpr double kTmaRowClocks = 1.9;  // for TMA to move one row of a panel
constexpr double kTmaShortRowClocks = 2.45;  // likewise, if the head does not fill its panels
constexpr double kTmaZeroRowClocks = 2.28;  // likewise, to fill it with zeros
constexpr double kSchedulerKvTileClocks = 646;  // for the tile scheduler to publish one
constexpr double kSchedulerReadClocks = 507;  // for each of its reads of global memory
constexpr double kUnevenTailShare = 0.398;  // of a query tile: how unevenly the blocks end
// With packed sequences.
constexpr double kPackedLaunchClocks = 4890;  // to find the first query tile, and end unevenly
constexpr double kPackedEmptyKvTiles = 1.76;  // of a query tile, which its consumers skip
constexpr double kPackedKvTileClocks = 113;  // more for each KV tile; other consumers hide them

}  // namespace fmha::gen

namespace fmha::decode {

constexpr double kLaunchMicroseconds = 2.4;
constexpr double kUnevenQueriesMicroseconds = 4;  // if packed sequences have many queries each
// For each multiprocessor.
constexpr double kL2BytesPerMicrosecond = 41667;
constexpr double kLockstepL2Factor = 1.6;  // on that, if L2 serves equal requests together
constexpr double kLoadBytesPerMicrosecond = 68000;  // the most that one takes in
constexpr double kBunchedLoadFactor = 1.35;  // on the time of loads, if few blocks share a path
// One warp's KV tile in the narrow kernel.
constexpr double kNarrowKvTileMicroseconds = 0.17;
constexpr double kNarrowMicrosecondsPerColumn = 0.001171875;  // of K and V
constexpr double kNarrowMicrosecondsPerRow = 0.024;
constexpr double kNarrowFp4Factor = 1.4;  // on their sum
// The narrow kernel's prologue and epilogue, for each sequence of a block.
constexpr double kNarrowEndsMicrosecondsPerWarp = 0.08;
constexpr double kNarrowEndsMicrosecondsPerRow = 0.12;
constexpr double kNarrowEndsMicrosecondsPerColumn = 0.005;  // to convert a wide head's Q
constexpr double kNarrowClusterMicroseconds = 0.4;  // to merge the ranks
constexpr double kNarrowClusterMicrosecondsPerRank = 0.08;
// A block's KV tile in the wide kernel.
constexpr double kWideKvTileMicroseconds = 0.62;
constexpr double kWideTmaMicrosecondsPerColumn = 0.00145;  // of K
constexpr double kWideFp8MicrosecondsPerColumn = 0.0028;  // instead, to widen FP8
constexpr double kWideFp4MicrosecondsPerColumn = 0.0042;  // instead, to widen FP4
// The wide kernel's prologue and epilogue, for each sequence of a block.
constexpr double kWideEndsMicroseconds = 1;
constexpr double kWideFillStages = 3;  // that all blocks load before the first MMA
constexpr double kWideStoreBytesPerMicrosecond = 35000;  // of a block's FP32 output
constexpr double kWideClusterMicroseconds = 1;  // to merge the ranks
constexpr double kWideClusterBytesPerMicrosecond = 90000;
constexpr double kWideMulticastMicroseconds = 1.5;
// To combine the KV splits of one sequence through the workspace.
constexpr double kCombineMicroseconds = 1.5;
constexpr double kCombineMicrosecondsPerSplit = 0.03;
constexpr double kCombineBytesPerMicrosecond = 60000;

}  // namespace fmha::decode

namespace fmha::gemm {

constexpr double kLaunchMicroseconds = 2.2;
constexpr double kMulticastLaunchMicroseconds = 0.3;
constexpr double kLoadBytesPerMicrosecond = 125000;  // the most that one multiprocessor takes in
// One K tile. A narrow tile is bound by the latency of its MMAs, and a wide one by their rate.
constexpr double kNarrowKTileMicroseconds = 0.173;
constexpr double kNarrowMicrosecondsPerToken = 0.0005;
constexpr double kNarrowScaledMicrosecondsPerToken = 0.0017;  // instead, with block scales
constexpr double kWideKTileMicroseconds = 0.022;
constexpr double kWideMicrosecondsPerToken = 0.00233;
constexpr double kWideScaledKTileMicroseconds = 0.076;  // more, with block scales
constexpr double kWideMulticastFactor = 0.99;  // on their sum
// The prologue and epilogue of one output tile.
constexpr double kEndsMicroseconds = 0.37;
constexpr double kNarrowEndsMicrosecondsPerToken = 0.0095;
constexpr double kWideEndsMicrosecondsPerToken = 0.0037;
constexpr double kScaledEndsMicroseconds = 0.38;  // to read the first block scales
constexpr double kRaggedEndsMicroseconds = 0.3;  // to find the tile among the offsets
constexpr double kSplitKMicroseconds = 1.37;  // to add up the ranks' shares
constexpr double kSplitKMicrosecondsPerToken = 0.006;

}  // namespace fmha::gemm
// clang-format on
