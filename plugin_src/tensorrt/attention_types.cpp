// The part of AttentionNode that judges types, and makes a problem of them and the attributes.
#include <algorithm>

#include "dispatch/error.h"
#include "dispatch/plan.h"
#include "tensorrt/attention_node.h"
#include "tensorrt/quantised.h"
#include "tensorrt/type_forms.h"

namespace fmha::trt {
namespace {

using nv::DataType;

bool holdsQkv(Role role) { return role <= kQkv; }

int32_t shiftOf(int32_t block) { return block == 0 ? 0 : __builtin_ctz(block); }

}  // namespace

std::vector<Types> AttentionNode::typeForms() const {
  constexpr DataType kInt8 = DataType::kINT8, kFp8 = DataType::kFP8;
  std::vector<Types> forms;
  const auto add = [&](DataType q, DataType k, DataType v) {
    forms.push_back(inputTypes({q, k, v}, DataType::kFLOAT));
    if (has(kBias) && is16Bit(q)) forms.push_back(inputTypes({q, k, v}, q));
  };
  if (has(kQBlockScales)) {
    add(kInt8, kInt8, kFp8);
    return forms;
  }
  const bool anyType = !fp4Cache_ && !hasBlocks();
  for (const DataType q : {DataType::kHALF, DataType::kBF16}) {
    fp4Cache_ ? add(q, kInt8, kInt8) : add(q, q, q);
    if (anyType && has(kQ)) add(q, kFp8, kFp8);
  }
  if (anyType) {
    for (const DataType type : {kInt8, kFp8}) add(type, type, type);
  }
  return forms;
}

DataType AttentionNode::usualType(Role role) const {
  if (fp4Cache_ && (role == kKBlockScales || role == kVBlockScales)) return DataType::kFP8;
  const bool real = role == kAlibiSlopes || role == kSinks || role >= kQScale;
  return real ? DataType::kFLOAT : DataType::kINT32;
}

Types AttentionNode::inputTypes(const QkvTypes& qkv, DataType biasType) const {
  Types types;
  for (const Role role : roles_) {
    const size_t part = role == kV ? 2 : role == kK || role == kKv ? 1 : 0;
    types.push_back(holdsQkv(role) ? qkv[part] : role == kBias ? biasType : usualType(role));
  }
  return types;
}

void AttentionNode::checkTypes(const Types& inputs) const {
  checkTypeForms(positions_, typeForms(), inputs,
                 fp4Cache_     ? " for an FP4 cache"
                 : hasBlocks() ? " for block scales"
                               : "");
  if (inputs.size() < roles_.size()) return;
  const Problem problem = problemOf(inputs);
  checkScaling(problem);
  checkSupported(problem);
}

void AttentionNode::checkScaling(const Problem& problem) const {
  const AttentionAttributes& a = attributes_;
  const bool int8 = problem.kvType == DType::kInt8;
  const auto types = [&] {
    return concat("Q is ", nameOf(problem.type), " and V is ", nameOf(problem.kvType));
  };
  if (!int8 && a.probScale != 0) {
    fail("prob_scale is for INT8 only, but ", types(), ": leave it at 0");
  }
  if (problem.isQuantised()) return;
  const std::pair<Role, float> scales[] = {
      {kQScale, a.qScale}, {kKScale, a.kScale}, {kVScale, a.vScale}, {kOutScale, a.outScale}};
  for (const auto& [role, value] : scales) {
    if (!has(role) && (value == 1 || (int8 && role == kOutScale))) continue;
    fail(has(role) ? "input '" : "attribute '", nameOf(role), "' is for ",
         has(role) || role != kOutScale ? "" : "INT8, ", "FP8, FP4 and block scales, but ", types(),
         int8 ? ": fold it into the attributes scale and out_scale" : ": leave it out");
  }
  if (problem.shape.outType != problem.type) {
    fail("attribute 'out_type' is for FP8, FP4 and block scales, but ", types(),
         ": leave it empty, and cast the output");
  }
}

Types AttentionNode::outputTypes(const Types& inputs) const {
  Types types{outType_ ? tensorType(*outType_) : inputs[positions_[sources_[0].role]]};
  if (attributes_.outputLse) types.push_back(DataType::kFLOAT);
  if (hasFp4Output()) types.push_back(DataType::kFP8);
  return types;
}

// Without lengths and strides.
Problem AttentionNode::problemOf(const Types& types) const {
  const AttentionAttributes& a = attributes_;
  Problem problem;
  problem.type = kernelType(types[positions_[sources_[0].role]]);
  problem.kvType = fp4Cache_ ? DType::kE2M1 : kernelType(types[positions_[sources_[2].role]]);
  problem.kvLengths = has(kKvLengths);
  problem.keyMask = has(kKeyMask);
  problem.packedMask = has(kMaskBits);
  problem.bias = has(kBias);
  problem.alibi = has(kAlibiSlopes);
  problem.sinks = has(kSinks);
  problem.offsets = has(kQOffsets);
  problem.paged = has(kPageTable);
  problem.treeMask = has(kTreeMask);
  problem.latent = isLatent();
  problem.lse = a.outputLse != 0;
  problem.quantize = hasBlocks() && !has(kQBlockScales);

  AttentionShape& shape = problem.shape;
  shape.heads = a.numHeads;
  shape.kvHeads = a.numKvHeads;
  shape.headSize = a.headSize;
  shape.vHeadSize = a.vHeadSize;
  shape.bottomRight = a.alignment == "bottom_right";
  // No two positions are kMaxLength apart, so the clamps change no result.
  shape.windowLeft = std::min(a.windowLeft, kMaxLength);
  shape.windowRight = a.causal ? 0 : std::min(a.windowRight, kMaxLength);
  shape.chunkSize = std::min(a.chunkSize, kMaxLength);
  shape.scale = a.scale * a.qScale * a.kScale;
  shape.softcap = a.softcap;
  shape.probScale = a.probScale;
  shape.outScale = a.outScale * a.vScale;
  shape.outType = outType_.value_or(problem.type);
  shape.blocks.qShift = shiftOf(a.qBlock);
  shape.blocks.kShift = shiftOf(a.kBlock);
  shape.blocks.vShift = shiftOf(a.vBlock);
  if (has(kBias)) shape.biasType = kernelType(types[positions_[kBias]]);
  return problem;
}

}  // namespace fmha::trt
