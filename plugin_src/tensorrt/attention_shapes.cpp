// The part of AttentionNode that judges shapes.
#include "base/error.h"
#include "tensorrt/attention_node.h"
#include "tensorrt/quantised.h"
#include "tensorrt/sequences.h"

namespace fmha::trt {

AttentionNode::Sizes AttentionNode::sizesOf(const std::vector<Shape>& inputs) const {
  const auto extentOf = [&](const Source& source) {
    return source.layout.extentOf(nameOf(source.role), inputs[positions_[source.role]]);
  };
  const Extent q = extentOf(sources_[0]), k = extentOf(sources_[1]), v = extentOf(sources_[2]);
  if (has(kPageTable)) {
    if (!k.batch.mayEqual(v.batch)) {
      fail("K has ", k.batch, " pages and V has ", v.batch, ": they must be equal");
    }
  } else if (!q.batch.mayEqual(k.batch) || !q.batch.mayEqual(v.batch) ||
             !k.batch.mayEqual(v.batch)) {
    fail("Q, K and V have the batch sizes ", q.batch, ", ", k.batch, " and ", v.batch,
         ": they must be equal");
  }
  if (!k.tokens.mayEqual(v.tokens)) {
    fail("K has ", k.tokens, " tokens and V has ", v.tokens, ": they must be equal");
  }
  const Dim sequences = has(kQOffsets) ? sequencesOf(inputs[positions_[kQOffsets]]) : q.batch;
  if (!has(kPageTable)) return {q, k, k.tokens.value(), sequences};
  return {q, k, pagedCapacity(k, inputs[positions_[kPageTable]], sequences), sequences};
}

void AttentionNode::checkOptionalShapes(const std::vector<Shape>& inputs,
                                        const Sizes& sizes) const {
  // Bit n of `broadcasts` lets axis n be 1 instead.
  const auto expect = [&](Role role, const Shape& wanted, unsigned broadcasts = 0) {
    if (!has(role)) return;
    const Shape& shape = inputs[positions_[role]];
    bool valid = shape.size() == wanted.size();
    for (size_t axis = 0; valid && axis < shape.size(); ++axis) {
      valid = shape[axis].mayEqual(wanted[axis]) ||
              (broadcasts >> axis & 1 && shape[axis].value() == 1);
    }
    if (valid) return;
    std::string text;
    for (size_t axis = 0; axis < wanted.size(); ++axis) {
      text += concat(axis ? ", " : "", wanted[axis], broadcasts >> axis & 1 ? " or 1" : "");
    }
    fail("input '", nameOf(role), "' has the shape ", shape, ": it must be [", text, "]");
  };
  const Dim batch = sizes.q.batch, heads = attributes_.numHeads;
  const Dim queries = sizes.q.tokens, keys = sizes.keys;
  const auto sizeOfAxis = [&](const InputAxis& axis) {
    const Dim& whole = axis.size == 'B'   ? sizes.sequences
                       : axis.size == 'H' ? heads
                       : axis.size == 'S' ? queries
                                          : keys;
    return Dim(whole.value()).ceilDiv(axis.per);
  };
  for (size_t role = 0; role < std::size(kInputs); ++role) {
    const InputRow& row = kInputs[role];
    if (row.rank == 0 || !positions_.has(role)) continue;
    Shape wanted;
    unsigned broadcasts = 0;
    for (size_t axis = 0; axis < row.rank; ++axis) {
      wanted.push_back(sizeOfAxis(row.axes[axis]));
      broadcasts |= unsigned{row.axes[axis].broadcasts} << axis;
    }
    if (has(kQOffsets) && role == kKeyMask) {  // it is packed as the keys are
      wanted[0] = 1;
      broadcasts = 0;
    }
    if (has(kQOffsets) && role == kBias) wanted[2] = wanted[3] = Dim();  // its lengths are its own
    expect(static_cast<Role>(role), wanted, broadcasts);
  }

  if (has(kQOffsets)) expect(kKvOffsets, {inputs[positions_[kQOffsets]][0]});
  if (has(kMaskBits)) {
    const Shape& bits = inputs[positions_[kMaskBits]];
    const Dim rows = bits[2].value();
    expect(kMaskTiles, {bits[0], bits[1], rows.ceilDiv(kMaskTile), keys.ceilDiv(kMaskTile)});
  }
  for (const Role role : {kQScale, kKScale, kVScale, kOutScale}) {
    if (has(role)) checkScaleInput(nameOf(role), inputs[positions_[role]]);
  }
  if (has(kQBlockScales)) {
    const AttentionAttributes& a = attributes_;
    expect(kQBlockScales, {batch, heads, Dim(queries.value()).ceilDiv(a.qBlock)});
    expect(kKBlockScales, {batch, a.numKvHeads, keys.ceilDiv(a.kBlock)});
    expect(kVBlockScales, {batch, a.numKvHeads, ceilDiv(a.vHeadSize, a.vBlock)});
  } else if (fp4Cache_) {
    for (const Role role : {kKBlockScales, kVBlockScales}) {
      if (!has(role)) continue;
      checkFp4Scales(nameOf(role), inputs[positions_[role]],
                     role == kKBlockScales ? kScalesLayout_ : vScalesLayout_, sizes.kv);
    }
  }
}

std::vector<Shape> AttentionNode::outputShapes(const std::vector<Shape>& inputs) const {
  const Sizes sizes = sizesOf(inputs);
  checkOptionalShapes(inputs, sizes);
  std::vector<Shape> outputs{outLayout_.shapeOf(sizes.q)};
  if (attributes_.outputLse)
    outputs.push_back({sizes.q.batch, attributes_.numHeads, sizes.q.tokens});
  if (hasFp4Output()) outputs.push_back(outScalesLayout_.shapeOf(sizes.q));
  return outputs;
}

}  // namespace fmha::trt
