// The compile-time traits of a kernel variant: one row of the table in cubins/. A kernel's source
// receives its row as FMHA_TILE, and the dispatcher reads the same values at run time.
#pragma once

#include "kernels/common/params.h"

namespace fmha {

struct Tile {
  DType type;     // of Q
  int headSize;   // the largest that it serves; smaller ones are zero-filled
  int vHeadSize;  // likewise
  int rows;       // queries of one block
  int keys;       // keys of one KV tile
  int warps;      // that multiply: the consumers
  int stages;     // K and V tiles in flight
  bool scoreMod;  // takes a bias, a soft cap, ALiBi, or a scale that is not positive
  int options;    // bits that each family defines in its config.h
  DType kvType;   // of V, and of K unless Q is INT8
};

}  // namespace fmha
