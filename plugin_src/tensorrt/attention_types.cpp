// The part of AttentionNode that judges types, and makes a problem of them and the attributes.
#include <algorithm>
#include <array>

#include "dispatch/error.h"
#include "dispatch/plan.h"
#include "tensorrt/attention_node.h"
#include "tensorrt/quantised.h"

namespace fmha::trt {
namespace {

using nv::DataType;

bool holdsQkv(Role role) { return role <= kQkv; }

// Whether an input can have this type when Q, K and V have those.
bool fits(Role role, DataType type, const QkvTypes& form) {
  const auto [q, k, v] = form;
  if (role == kBias) return type == DataType::kFLOAT || (type == q && is16Bit(q));
  const bool holdsQ = role == kQ || role == kQkv;
  const bool holdsK = role == kK || role == kKv || role == kQkv;
  const bool holdsV = role == kV || role == kKv || role == kQkv;
  return (!holdsQ || type == q) && (!holdsK || type == k) && (!holdsV || type == v);
}

// "FP16, BF16 or FP8".
std::string typesThatFit(Role role, const std::vector<QkvTypes>& forms) {
  std::vector<const char*> names;
  for (const DataType type :
       {DataType::kFLOAT, DataType::kHALF, DataType::kBF16, DataType::kINT8, DataType::kFP8}) {
    const auto accepts = [&](const QkvTypes& form) { return fits(role, type, form); };
    if (std::any_of(forms.begin(), forms.end(), accepts)) names.push_back(nameOf(type));
  }
  std::string text;
  for (size_t n = 0; n < names.size(); ++n) {
    text += concat(n == 0 ? "" : n + 1 < names.size() ? ", " : " or ", names[n]);
  }
  return text;
}

int32_t shiftOf(int32_t block) { return block == 0 ? 0 : __builtin_ctz(block); }

}  // namespace

std::vector<QkvTypes> AttentionNode::forms() const {
  constexpr DataType kInt8 = DataType::kINT8, kFp8 = DataType::kFP8;
  if (has(kQBlockScales)) return {{kInt8, kInt8, kFp8}};
  std::vector<QkvTypes> forms;
  for (const DataType q : {DataType::kHALF, DataType::kBF16}) {
    forms.push_back(fp4Cache_ ? QkvTypes{q, kInt8, kInt8} : QkvTypes{q, q, q});
    if (!fp4Cache_ && !hasBlocks()) forms.push_back({q, kFp8, kFp8});
  }
  if (fp4Cache_ || hasBlocks()) return forms;
  forms.insert(forms.end(), {{kInt8, kInt8, kInt8}, {kFp8, kFp8, kFp8}});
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
  std::vector<QkvTypes> left = forms();
  std::string cause = fp4Cache_ ? " for an FP4 cache" : hasBlocks() ? " for block scales" : "";
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Role role = roles_[index];
    const DataType type = inputs[index];
    const auto refuse = [&](const auto&... accepted) {
      fail("input '", nameOf(role), "' is ", nameOf(type), ": cast it to ", accepted...);
    };
    if (!holdsQkv(role) && role != kBias) {
      if (type != usualType(role)) refuse(nameOf(usualType(role)));
      continue;
    }
    std::vector<QkvTypes> kept;
    std::copy_if(left.begin(), left.end(), std::back_inserter(kept),
                 [&](const QkvTypes& form) { return fits(role, type, form); });
    if (kept.empty() && role == kBias) refuse("FP32, or to the type of a 16-bit Q");
    if (kept.empty()) refuse(typesThatFit(role, left), cause);
    if (kept.size() < left.size()) cause += concat(", as '", nameOf(role), "' is ", nameOf(type));
    left = std::move(kept);
  }
  if (inputs.size() < roles_.size()) return;
  const Problem problem = problemOf(inputs);
  checkScaling(problem);
  checkSupported(problem);
}

void AttentionNode::checkScaling(const Problem& problem) const {
  const AttentionAttributes& a = attributes_;
  const bool int8 = problem.kvType == DType::kInt8;
  const std::string types =
      concat("Q is ", nameOf(problem.type), " and V ", nameOf(problem.kvType));
  if (!int8 && a.probScale != 0) {
    fail("prob_scale is for INT8 only, but ", types, ": leave it at 0");
  }
  if (problem.isQuantised()) return;
  const std::pair<Role, float> scales[] = {
      {kQScale, a.qScale}, {kKScale, a.kScale}, {kVScale, a.vScale}, {kOutScale, a.outScale}};
  for (const auto& [role, value] : scales) {
    if (!has(role) && (value == 1 || (int8 && role == kOutScale))) continue;
    fail(has(role) ? "input '" : "attribute '", nameOf(role), "' is for ",
         has(role) || role != kOutScale ? "" : "INT8, ", "FP8, FP4 and block scales, but ", types,
         int8 ? ": fold it into the attributes scale and out_scale" : ": leave it out");
  }
  if (problem.shape.outType != problem.type) {
    fail("attribute 'out_type' is for FP8, FP4 and block scales, but ", types,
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
  problem.deviceScales = has(kQScale) || has(kKScale);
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
