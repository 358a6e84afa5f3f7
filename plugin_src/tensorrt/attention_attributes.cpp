// The part of AttentionNode that judges attributes and types.
#include <algorithm>
#include <optional>

#include "dispatch/error.h"
#include "dispatch/plan.h"
#include "tensorrt/attention_node.h"

namespace fmha::trt {
namespace {

using nv::DataType;

constexpr const char* kRoleNames[kRoleCount] = {
    "q",         "k",          "v",          "kv",       "qkv",          "kv_lengths",
    "key_mask",  "mask_bits",  "mask_tiles", "bias",     "alibi_slopes", "sinks",
    "q_offsets", "kv_offsets", "page_table", "tree_mask"};

// Keeps products of head counts, head sizes and lengths inside 64 bits.
constexpr int32_t kMaxHeadsOrSize = 65535;

template <typename Value, typename... Accepted>
void require(bool valid, const char* name, const Value& value, const Accepted&... accepted) {
  if (!valid) fail("attribute '", name, "' is ", value, ": give ", accepted...);
}

void checkValues(const AttentionAttributes& a) {
  const std::pair<const char*, int32_t> counts[] = {{"num_heads", a.numHeads},
                                                    {"num_kv_heads", a.numKvHeads},
                                                    {"head_size", a.headSize},
                                                    {"v_head_size", a.vHeadSize}};
  for (const auto& [name, count] : counts) {
    require(count >= 1 && count <= kMaxHeadsOrSize, name, count, "1 to ", kMaxHeadsOrSize);
  }
  require(a.numHeads % a.numKvHeads == 0, "num_kv_heads", a.numKvHeads,
          "a divisor of num_heads, which is ", a.numHeads);
  require(a.causal == 0 || a.causal == 1, "causal", a.causal, "0 or 1");
  require(a.outputLse == 0 || a.outputLse == 1, "output_lse", a.outputLse, "0 or 1");
  require(a.alignment == "bottom_right" || a.alignment == "top_left", "alignment", a.alignment,
          "bottom_right or top_left");
  require(a.windowLeft >= -1, "window_left", a.windowLeft, "0 or more, or -1 for no limit");
  require(a.windowRight >= -1, "window_right", a.windowRight, "0 or more, or -1 for no limit");
  require(a.chunkSize >= 0, "chunk_size", a.chunkSize, "a positive size, or 0 for none");
  require(a.softcap >= 0, "softcap", a.softcap, "a positive cap, or 0 for none");
  require(a.probScale >= 0, "prob_scale", a.probScale, "a positive step, or 0");
  require(a.outScale > 0, "out_scale", a.outScale, "a positive factor");
}

bool holdsQkv(Role role) { return role <= kQkv; }

// Of an input that does not hold Q, K or V. A bias may have Q's type instead.
DataType usualType(Role role) {
  const bool real = role == kBias || role == kAlibiSlopes || role == kSinks;
  return real ? DataType::kFLOAT : DataType::kINT32;
}

DType kernelType(DataType type) {
  if (type == DataType::kHALF) return DType::kF16;
  if (type == DataType::kBF16) return DType::kBF16;
  return type == DataType::kINT8 ? DType::kInt8 : DType::kF32;
}

}  // namespace

const char* nameOf(Role role) { return kRoleNames[role]; }

AttentionNode::AttentionNode(FieldReader& fields) {
  AttentionAttributes::visit(attributes_, fields);
  checkValues(attributes_);
  readInputs();
  readLayouts();
}

void AttentionNode::readInputs() {
  positions_ = InputList(attributes_.inputs, {kRoleNames, kRoleNames + kRoleCount});
  const auto refuse = [&](const auto&... reason) { positions_.refuse(reason...); };
  for (int index = 0; index < positions_.size(); ++index) {
    roles_.push_back(static_cast<Role>(positions_.roleAt(index)));
  }
  if (has(kQ) + has(kQkv) != 1 || has(kK) + has(kKv) + has(kQkv) != 1 || has(kV) > has(kK)) {
    refuse("it must hold exactly one of 'q,k,v', 'q,k', 'q,kv' and 'qkv'");
  }
  if (has(kMaskBits) != has(kMaskTiles)) refuse("give both mask_bits and mask_tiles, or neither");
  if (has(kKvOffsets) && !has(kQOffsets)) refuse("kv_offsets needs q_offsets");
  for (const Role role : {kKeyMask, kMaskBits, kTreeMask, kBias}) {
    if (has(kQOffsets) && has(role)) refuse("offsets do not combine with ", nameOf(role));
  }
  if (has(kQOffsets) && has(kKvLengths) && !has(kPageTable)) {
    refuse("offsets do not combine with kv_lengths, unless there is a page_table");
  }
  for (const Role role : {kQkv, kKvOffsets}) {
    if (has(kPageTable) && has(role)) refuse("page_table does not combine with ", nameOf(role));
  }
}

void AttentionNode::readLayouts() {
  const AttentionAttributes& a = attributes_;
  const auto read = [&](const char* attribute, const std::string& text, std::vector<Part> parts) {
    Layout layout(attribute, text, std::move(parts));
    if (has(kPageTable) && (attribute[0] == 'k' || attribute[0] == 'v')) {
      if (layout.has('b')) return layout;
      fail(attribute, " '", text, "' lacks the b axis that counts pages: use 'bshd' or 'bhsd'");
    }
    if (has(kQOffsets) && layout.has('b')) {
      fail(attribute, " '", text,
           "' has a b axis, but offsets are given: use a layout such as 'shd'");
    }
    return layout;
  };
  const Part q{a.numHeads, a.headSize}, k{a.numKvHeads, a.headSize}, v{a.numKvHeads, a.vHeadSize};
  if (has(kQkv)) {
    const Layout packed = read("q_layout", a.qLayout, {q, k, v});
    sources_ = {{{kQkv, packed, 0}, {kQkv, packed, 1}, {kQkv, packed, 2}}};
  } else if (has(kKv)) {
    const Layout packed = read("k_layout", a.kLayout, {k, v});
    sources_ = {{{kQ, read("q_layout", a.qLayout, {q}), 0}, {kKv, packed, 0}, {kKv, packed, 1}}};
  } else if (isLatent()) {
    const Layout keys = read("k_layout", a.kLayout, {k});
    sources_ = {{{kQ, read("q_layout", a.qLayout, {q}), 0}, {kK, keys, 0}, {kK, keys, 0}}};
  } else {
    sources_ = {{{kQ, read("q_layout", a.qLayout, {q}), 0},
                 {kK, read("k_layout", a.kLayout, {k}), 0},
                 {kV, read("v_layout", a.vLayout, {v}), 0}}};
  }
  outLayout_ = read("out_layout", a.outLayout, {{a.numHeads, a.vHeadSize}});
}

Types AttentionNode::inputTypes(DataType type, DataType biasType) const {
  Types types;
  for (const Role role : roles_) types.push_back(holdsQkv(role) ? type : usualType(role));
  if (has(kBias)) types[positions_[kBias]] = biasType;
  return types;
}

void AttentionNode::checkTypes(const Types& inputs) const {
  std::optional<size_t> leader;  // the first input that has Q's type
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Role role = roles_[index];
    const DataType type = inputs[index];
    const auto refuse = [&](const auto&... accepted) {
      fail("input '", nameOf(role), "' is ", nameOf(type), ": cast it to ", accepted...);
    };
    const bool is16Bit = type == DataType::kHALF || type == DataType::kBF16;
    if (holdsQkv(role)) {
      if (!is16Bit && type != DataType::kINT8) refuse("FP16, BF16 or INT8");
    } else if (type == usualType(role)) {
      continue;
    } else if (role != kBias || !is16Bit) {
      refuse(nameOf(usualType(role)));
    }
    if (!leader) leader = index;
    if (type == inputs[*leader]) continue;
    if (role == kBias) refuse("FP32, or to the type of a 16-bit Q");
    refuse(nameOf(inputs[*leader]), ", the type of '", nameOf(roles_[*leader]), "'");
  }
  if (inputs.size() < roles_.size()) return;
  const Problem problem = problemOf(inputs);
  if (problem.type != DType::kInt8 && (attributes_.probScale != 0 || attributes_.outScale != 1)) {
    fail("prob_scale and out_scale are for INT8 only, but Q is ", nameOf(inputs[*leader]),
         ": leave them at 0 and 1");
  }
  checkSupported(problem);
}

Types AttentionNode::outputTypes(const Types& inputs) const {
  Types types{inputs[positions_[sources_[0].role]]};
  if (attributes_.outputLse) types.push_back(DataType::kFLOAT);
  return types;
}

// Without lengths and strides.
Problem AttentionNode::problemOf(const Types& types) const {
  const AttentionAttributes& a = attributes_;
  Problem problem;
  problem.type = kernelType(types[positions_[sources_[0].role]]);
  problem.kvType = problem.shape.outType = problem.type;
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
  shape.scale = a.scale;
  shape.softcap = a.softcap;
  shape.probScale = a.probScale;
  shape.outScale = a.outScale;
  if (has(kBias)) shape.biasType = kernelType(types[positions_[kBias]]);
  return problem;
}

}  // namespace fmha::trt
