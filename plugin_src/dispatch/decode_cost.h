// The cost model of the decode kernels, and with it the choice of KV splits.
#pragma once

#include <vector>

#include "dispatch/plan.h"

namespace fmha::decode {

// A cache of up to this many keys is never cut into KV splits, and so needs no workspace.
constexpr int kUnsplitKeys = 512;
constexpr int kFewQueries = 32;    // of one sequence
constexpr int kContextRows = 128;  // a typical query tile of the other families

// What shapes say of one kernel's work. Lengths are on the device, so every cache is taken as full.
class Work {
 public:
  Work(const Variant& variant, const Problem& problem, const Device& device);

  // Whether the kernel can run with this split.
  bool allows(const Split& split) const;

  // Whether the KV splits get equal shares of the KV tiles, rather than whole sequences.
  bool isStreamK(const Split& split) const;

  // What starting and ending a sequence costs a KV split.
  int overheadKvTiles(const Split& split) const;

  // Those that are worth an estimate.
  std::vector<Split> likelySplits() const;

  double microseconds(const Split& split) const;

  // What memory could deliver before the blocks ask for their first keys.
  double idleBytes(const Split& split) const;

  int parts, tiles;    // of one key head, side by side
  int64_t headSlices;  // key heads x parts x tiles
  int64_t runs;        // of one head slice: its sequences, or with offsets their tiles

 private:
  int64_t concurrentBlocks(int ranks) const;
  double kvTileMicroseconds(double sharing) const;
  double mainLoopMicroseconds(const Split& split, double kvTiles, double blocksAtOnce) const;
  double endsMicroseconds(const Split& split, double blocksAtOnce) const;
  double partialBytes(int rows) const;
  double l2BytesPerMicrosecond() const;

  const Variant& variant_;
  const Tile& tile_;
  const Problem& problem_;
  const Device& device_;
  int kvTiles_;  // of one run
  int rows_;     // of a full tile that are in use
  double reading_;
};

// Too few to fill a tile of the other families, or to give every multiprocessor one of their tiles.
bool hasFewQueries(const Problem& problem, const Device& device);

// The least time in which the visible keys and values can leave memory.
double readingMicroseconds(const Problem& problem, const Device& device);

// The time of a context kernel that must also fetch its keys, which takes `reading` by itself.
double besideReading(double microseconds, double reading);

}  // namespace fmha::decode
