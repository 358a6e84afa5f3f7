#include "tensorrt/qkv_append.h"

namespace fmha::trt::qkv {

using Table = KvAppendTable;

void checkAttributes(const KvAppendAttributes& a, const InputList& inputs) {
  const bool normalises = inputs.has(Table::kQNorm) || inputs.has(Table::kKNorm);
  const bool rotates = a.rotarySize != 0;
  if (inputs.has(Table::kCos) != rotates || inputs.has(Table::kSin) != rotates) {
    inputs.refuse("give cos, sin and rotary_size together, or none of them");
  }
  if (a.rotaryInterleaved < 0 || a.rotaryInterleaved > rotates) {
    fail("attribute 'rotary_interleaved' is ", a.rotaryInterleaved,
         ": give 0, or 1 beside rotary_size");
  }
  if (a.normEpsilon < 0 || (a.normEpsilon > 0 && !normalises)) {
    fail("attribute 'norm_epsilon' is ", a.normEpsilon,
         ": give 0, or a positive number beside q_norm or k_norm");
  }
  if (!inputs.has(Table::kQkv)) {
    if (normalises || rotates || a.numHeads != 0) {
      inputs.refuse("num_heads, norms and RoPE need qkv in the place of k and v");
    }
    return;
  }
  if (inputs.has(Table::kK) || inputs.has(Table::kV)) inputs.refuse("give qkv, or k and v");
  if (!a.kvType.empty()) inputs.refuse("qkv is not for an FP4 cache: give k and v");
  if (std::max(a.headSize, a.vHeadSize) > kQkvMostHeadSize) {
    inputs.refuse("qkv takes heads of up to ", kQkvMostHeadSize, " values: give k and v");
  }
  if (a.rotarySize < 0 || a.rotarySize > a.headSize || a.rotarySize % kRotaryMultiple != 0) {
    fail("attribute 'rotary_size' is ", a.rotarySize, ": give a multiple of ", kRotaryMultiple,
         " up to head_size");
  }
}

Shape queriesShape(const KvAppendAttributes& a, const InputList& inputs,
                   const std::vector<Shape>& shapes, const Extent& tokens) {
  Shape shape{tokens.batch, tokens.tokens, a.rotarySize};
  if (inputs.has(Table::kQOffsets)) shape.erase(shape.begin());
  for (const int role : {Table::kCos, Table::kSin, Table::kQNorm, Table::kKNorm}) {
    const Shape wanted = role == Table::kCos || role == Table::kSin ? shape : Shape{a.headSize};
    if (!inputs.has(role) || mayEqual(shapes[inputs[role]], wanted)) continue;
    fail("input '", inputs.nameOf(role), "' has the shape ", shapes[inputs[role]], ": it must be ",
         wanted);
  }
  shape.back() = a.numHeads;
  shape.push_back(a.headSize);
  return shape;
}

QkvAppendParams paramsOf(const KvAppendAttributes& a, const Layout& layout, const Extent& tokens,
                         DType given) {
  const int64_t width = int64_t{a.numHeads} * a.headSize;
  QkvAppendParams params;
  params.q.from = inBytes(layout.place(0, tokens).strides, given);
  params.wide = given == DType::kF32;
  params.q.to = inBytes({tokens.tokens.value() * width, a.headSize, width}, DType::kF16);
  params.q.chunks = a.headSize / kQkvChunk;
  params.epsilon = a.normEpsilon;
  params.qHeads = a.numHeads;
  params.rotarySize = a.rotarySize;
  params.interleaved = a.rotaryInterleaved;
  return params;
}

void bind(QkvAppendParams& params, const InputList& inputs, const void* const* addresses,
          void* queries) {
  const auto floats = [&](int role) {
    const void* address = inputs.has(role) ? addresses[inputs[role]] : nullptr;
    checkAligned(inputs.nameOf(role), address);
    return static_cast<const float*>(address);
  };
  checkAligned("output", queries);
  params.q.tokens = static_cast<const uint8_t*>(addresses[inputs[Table::kQkv]]);
  params.q.cache = static_cast<uint8_t*>(queries);
  params.qNorm = floats(Table::kQNorm);
  params.kNorm = floats(Table::kKNorm);
  params.cos = floats(Table::kCos);
  params.sin = floats(Table::kSin);
}

}  // namespace fmha::trt::qkv
