// The part of AttentionNode that judges types.
#include "base/error.h"
#include "dispatch/plan.h"
#include "tensorrt/attention_node.h"
#include "tensorrt/quantised.h"
#include "tensorrt/type_forms.h"

namespace fmha::trt {

using nv::DataType;

Scaling AttentionNode::scaling() const {
  if (fp4Cache_) return Scaling::kFp4Cache;
  if (has(kQBlockScales)) return Scaling::kBlocks;
  return hasBlocks() ? Scaling::kOnTheFly : Scaling::kNone;
}

std::vector<Types> AttentionNode::typeForms() const {
  std::vector<Types> forms;
  for (const Form& form : kForms) {
    const DataType q = form.types[0];
    if (form.scaling != scaling() || (has(kQkv) && form.types[1] != q)) continue;
    forms.push_back(positions_.typesIn(form));
    if (has(kBias) && is16Bit(q)) forms.push_back(positions_.typesIn(form, q));
  }
  return forms;
}

Types AttentionNode::inputTypes(const QkvTypes& qkv, DataType biasType) const {
  return positions_.typesIn({qkv, scaling()}, biasType);
}

void AttentionNode::checkTypes(const Types& inputs) const {
  checkTypeForms(positions_, typeForms(), inputs,
                 fp4Cache_     ? " for an FP4 cache"
                 : hasBlocks() ? " for block scales"
                               : "");
  if (static_cast<int>(inputs.size()) < inputCount()) return;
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

}  // namespace fmha::trt
