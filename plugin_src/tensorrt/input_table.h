// What the operators' tables are made of. The build generates the tables themselves, as
// operator_tables.h, from trt_fmha_plugin/ops.
#pragma once

#include <array>

#include "tensorrt/api.h"

namespace fmha::trt {

// Where an input's type comes from.
enum class TypeRule {
  kFixed,
  kQ,  // the form's type of Q, and so on
  kK,
  kV,
  kBias,         // FP32, or the type of a 16-bit Q
  kCacheScales,  // FP8 for an FP4 cache, and otherwise fixed
};

// One entry for each `per` of a node's sequences (B), heads (H), queries (S) or keys (T).
struct InputAxis {
  char size;
  int per;
  bool broadcasts;  // it may be 1 instead
};

using QkvTypes = std::array<nv::DataType, 3>;

// The attributes and inputs that select a form.
enum class Scaling { kNone, kFp4Cache, kBlocks, kOnTheFly };

// A combination of types that an operator takes.
struct Form {
  QkvTypes types;
  Scaling scaling;
};

struct InputRow {
  const char* name;
  TypeRule rule;
  nv::DataType fixedType;
  bool written;  // it comes out again
  size_t rank;   // 0 if the operator has code of its own for the shape
  InputAxis axes[4];

  nv::DataType typeIn(const Form& form, nv::DataType biasType) const {
    if (rule == TypeRule::kQ) return form.types[0];
    if (rule == TypeRule::kK) return form.types[1];
    if (rule == TypeRule::kV) return form.types[2];
    if (rule == TypeRule::kBias) return biasType;
    const bool ofFp4 = rule == TypeRule::kCacheScales && form.scaling == Scaling::kFp4Cache;
    return ofFp4 ? nv::DataType::kFP8 : fixedType;
  }
};

}  // namespace fmha::trt
