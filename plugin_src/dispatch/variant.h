// One compiled kernel. cubins/build.py generates the list from the table in cubins/.
#pragma once

#include <vector>

#include "kernels/common/tile.h"

namespace fmha {

enum class Family {
  kGen,
  kBert,
  kDecode,
  kGemm,
  kPackMask,
  kKvAppend,
  kQkvAppend,
  kQuantise,
  kCombine,
  kWiden
};

inline bool isAttention(Family family) { return family <= Family::kDecode; }

// The oldest driver that loads an image, which depends on the compiler that made it.
struct LeastDriver {
  int cuda = 0;           // as cuDriverGetVersion gives it
  const char* name = "";  // such as "driver 580 (CUDA 13.0)"
};

struct Variant {
  const char* name;  // also the kernel's symbol; the same for every SM
  Family family;
  int sm;
  bool ptx;  // the image is PTX, which any later SM can compile
  Tile tile;
  int registers;  // per thread, as ptxas reported
  const unsigned char* image;
  LeastDriver driver = {};
};

const std::vector<Variant>& variants();
const char* nameOf(Family family);

}  // namespace fmha
