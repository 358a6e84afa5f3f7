// The part of AttentionNode that judges attributes.
#include <cmath>

#include "base/error.h"
#include "tensorrt/attention_node.h"
#include "tensorrt/quantised.h"

namespace fmha::trt {
namespace {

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
  require(a.wideningMib >= 0, "widening_mib", a.wideningMib, "a positive size, or 0 for none");
  checkScaleAttribute("q_scale", a.qScale);
  checkScaleAttribute("k_scale", a.kScale);
  checkScaleAttribute("v_scale", a.vScale);
  checkScaleAttribute("out_scale", a.outScale);
  const float product = a.outScale * a.vScale;
  require(product > 0 && std::isfinite(product), "v_scale", a.vScale,
          "one whose product with out_scale fits in FP32");
  const std::pair<const char*, int32_t> blocks[] = {
      {"q_block", a.qBlock}, {"k_block", a.kBlock}, {"v_block", a.vBlock}};
  for (const auto& [name, size] : blocks) {
    require(size >= 0 && size <= kMaxLength && (size & (size - 1)) == 0, name, size,
            "a power of two up to ", kMaxLength, ", or 0 for no block scales");
    require((size == 0) == (a.qBlock == 0), name, size,
            "all of q_block, k_block and v_block, or none");
  }
}

std::optional<DType> outTypeOf(const std::string& name) {
  for (const DType type : {DType::kF16, DType::kBF16, DType::kE4M3, DType::kE2M1}) {
    if (name == nameOf(type)) return type;
  }
  require(name.empty(), "out_type", name,
          "float16, bfloat16, e4m3 or e2m1, or leave it empty for Q's type");
  return std::nullopt;
}

}  // namespace

AttentionNode::AttentionNode(FieldReader& fields) {
  AttentionAttributes::visit(attributes_, fields);
  checkValues(attributes_);
  fp4Cache_ = isFp4Cache(attributes_.kvType);
  outType_ = outTypeOf(attributes_.outType);
  readInputs();
  checkBlockScales();
  readLayouts();
}

void AttentionNode::readInputs() {
  positions_ = InputList(attributes_.inputs, kInputs);
  const auto refuse = [&](const auto&... reason) { positions_.refuse(reason...); };
  if (has(kQ) + has(kQkv) != 1 || has(kK) + has(kKv) + has(kQkv) != 1 || has(kV) > has(kK)) {
    refuse("it must hold exactly one of 'q,k,v', 'q,k', 'q,kv' and 'qkv'");
  }
  if (has(kMaskBits) != has(kMaskTiles)) refuse("give both mask_bits and mask_tiles, or neither");
  if (has(kKvOffsets) && !has(kQOffsets)) refuse("kv_offsets needs q_offsets");
  for (const Role role : {kMaskBits, kTreeMask}) {
    if (has(kQOffsets) && has(role)) refuse("offsets do not combine with ", nameOf(role));
  }
  for (const Role role : {kKeyMask, kBias}) {
    if (has(kQOffsets) && has(kPageTable) && has(role)) {
      refuse("offsets beside a page_table do not combine with ", nameOf(role));
    }
  }
  if (has(kQOffsets) && has(kKvLengths) && !has(kPageTable)) {
    refuse("offsets do not combine with kv_lengths, unless there is a page_table");
  }
  for (const Role role : {kQkv, kKvOffsets}) {
    if (has(kPageTable) && has(role)) refuse("page_table does not combine with ", nameOf(role));
  }
}

void AttentionNode::checkBlockScales() const {
  const AttentionAttributes& a = attributes_;
  const auto refuse = [&](const auto&... reason) { positions_.refuse(reason...); };
  const int given = has(kQBlockScales) + has(kKBlockScales) + has(kVBlockScales);
  if (hasFp4Output()) {
    require(a.vHeadSize % 32 == 0, "v_head_size", a.vHeadSize, "a multiple of 32 for FP4 output");
  }
  if (fp4Cache_) {
    require(a.headSize % 64 == 0, "head_size", a.headSize, "a multiple of 64 for an FP4 cache");
    require(a.vHeadSize % 64 == 0, "v_head_size", a.vHeadSize, "a multiple of 64 for an FP4 cache");
    require(!hasBlocks(), "q_block", a.qBlock, "no block sizes beside kv_type");
    if (!has(kK)) refuse("an FP4 cache cannot be packed: give 'q,k,v' or 'q,k'");
    if (has(kQBlockScales) || !has(kKBlockScales) || has(kVBlockScales) != has(kV)) {
      refuse("of the block scales, an FP4 cache needs ",
             has(kV) ? "k_block_scales and v_block_scales" : "k_block_scales", " and no other");
    }
  } else if (given > 0) {
    if (!hasBlocks()) refuse("block scales need kv_type, or q_block, k_block and v_block");
    if (given < 3) refuse("give all three block scales, or none to quantise on the fly");
    if (!has(kV)) refuse("block scales need 'q,k,v', as V's type is not K's");
    require(outType_.has_value(), "out_type", "empty", "the output's type beside block scales");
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
  const auto stored = [&](const Part& part) { return fp4Cache_ ? fp4Bytes(part) : part; };
  if (has(kQkv)) {
    const Layout packed = read("q_layout", a.qLayout, {q, k, v});
    sources_ = {{{kQkv, packed, 0}, {kQkv, packed, 1}, {kQkv, packed, 2}}};
  } else if (has(kKv)) {
    const Layout packed = read("k_layout", a.kLayout, {k, v});
    sources_ = {{{kQ, read("q_layout", a.qLayout, {q}), 0}, {kKv, packed, 0}, {kKv, packed, 1}}};
  } else if (isLatent()) {
    const Layout keys = read("k_layout", a.kLayout, {stored(k)});
    sources_ = {{{kQ, read("q_layout", a.qLayout, {q}), 0}, {kK, keys, 0}, {kK, keys, 0}}};
  } else {
    sources_ = {{{kQ, read("q_layout", a.qLayout, {q}), 0},
                 {kK, read("k_layout", a.kLayout, {stored(k)}), 0},
                 {kV, read("v_layout", a.vLayout, {stored(v)}), 0}}};
  }
  if (fp4Cache_) {
    kScalesLayout_ = read("k_layout", a.kLayout, {fp4Scales(k)});
    vScalesLayout_ = isLatent() ? kScalesLayout_ : read("v_layout", a.vLayout, {fp4Scales(v)});
  }
  const Part out{a.numHeads, a.vHeadSize};
  outLayout_ = read("out_layout", a.outLayout, {hasFp4Output() ? fp4Bytes(out) : out});
  if (hasFp4Output()) outScalesLayout_ = read("out_layout", a.outLayout, {fp4Scales(out)});
}

}  // namespace fmha::trt
