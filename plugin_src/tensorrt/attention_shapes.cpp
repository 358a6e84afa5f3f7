// The part of AttentionNode that judges shapes, and turns them and addresses into a launch.
#include "dispatch/error.h"
#include "dispatch/plan.h"
#include "tensorrt/attention_node.h"
#include "tensorrt/quantised.h"
#include "tensorrt/sequences.h"

namespace fmha::trt {
namespace {

int32_t narrow(const Dim& dim) { return static_cast<int32_t>(dim.value()); }

// The step between neighbours along `axis` of a contiguous tensor, or 0 if it broadcasts.
int64_t broadcastStride(const Shape& shape, size_t axis) {
  int64_t stride = shape[axis].value() == 1 ? 0 : 1;
  for (size_t inner = axis + 1; inner < shape.size(); ++inner) stride *= shape[inner].value();
  return stride;
}

Strides broadcastStrides(const Shape& shape) {
  return {broadcastStride(shape, 0), broadcastStride(shape, 1), broadcastStride(shape, 2)};
}

}  // namespace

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
  // The first `broadcasts` axes may be 1 instead.
  const auto expect = [&](Role role, std::initializer_list<Dim> wanted, size_t broadcasts = 0) {
    if (!has(role)) return;
    const Shape& shape = inputs[positions_[role]];
    bool valid = shape.size() == wanted.size();
    for (size_t axis = 0; valid && axis < shape.size(); ++axis) {
      valid = shape[axis].mayEqual(wanted.begin()[axis]) ||
              (axis < broadcasts && shape[axis].value() == 1);
    }
    if (valid) return;
    std::string text;
    for (size_t axis = 0; axis < wanted.size(); ++axis) {
      text += concat(axis ? ", " : "", wanted.begin()[axis], axis < broadcasts ? " or 1" : "");
    }
    fail("input '", nameOf(role), "' has the shape ", shape, ": it must be [", text, "]");
  };
  const Dim batch = sizes.q.batch, heads = attributes_.numHeads;
  const Dim queries = sizes.q.tokens, keys = sizes.keys;
  expect(kKvLengths, {sizes.sequences});
  expect(kTreeMask, {batch, queries, Dim(queries.value()).ceilDiv(kMaskWordBits)}, 1);
  expect(kKeyMask, {batch, keys}, 1);
  expect(kBias, {batch, heads, queries, keys}, 4);
  expect(kAlibiSlopes, {heads});
  expect(kSinks, {heads});
  if (has(kQOffsets)) expect(kKvOffsets, {inputs[positions_[kQOffsets]][0]});
  if (has(kMaskBits)) {
    expect(kMaskBits, {batch, heads, queries, keys.ceilDiv(kMaskWordBits)}, 3);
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

// The bounds of different tensors need not belong together, so they are not compared.
size_t AttentionNode::workspaceBytes(const Types& types, const std::vector<Shape>& largest) const {
  const auto most = [&](char letter, const Source& source) {
    return source.layout.most(letter, largest[positions_[source.role]]);
  };
  const auto bounded = [](int64_t size) {
    return size < 0 || size > kMaxLength ? kMaxLength : size;
  };
  int64_t keys = most('s', sources_[1]);
  if (has(kPageTable) && !largest[positions_[kPageTable]].empty()) {
    keys *= bounded(largest[positions_[kPageTable]].back().value());
  }
  Problem problem = problemOf(types);
  problem.shape.kvLen = static_cast<int32_t>(bounded(keys));
  problem.shape.qLen = most('s', sources_[0]);
  problem.shape.batch = has(kQOffsets) ? kMaxLength : most('b', sources_[0]);
  return fmha::workspaceBytes(problem);
}

AttentionLaunch AttentionNode::launchOf(const Types& types,
                                        const std::vector<Shape>& inputs) const {
  const Sizes sizes = sizesOf(inputs);
  AttentionLaunch launch{problemOf(types)};
  AttentionShape& shape = launch.problem.shape;
  shape.batch = narrow(sizes.sequences);
  shape.qLen = narrow(sizes.q.tokens);
  shape.kvLen = narrow(sizes.keys);
  if (has(kPageTable)) {
    shape.paging = pagingOf(sizes.kv, inputs[positions_[kPageTable]], shape.batch);
  }

  Strides* const strides[] = {&shape.q, &shape.k, &shape.v};
  for (size_t index = 0; index < sources_.size(); ++index) {
    const Source& source = sources_[index];
    const Placement placement = source.layout.place(source.part, index == 0 ? sizes.q : sizes.kv);
    *strides[index] = placement.strides;
    const bool empty = index > 0 && shape.kvLen == 0;  // its address may then be null
    launch.byteOffsets[index] =
        empty ? 0 : placement.offset * bytesOf(types[positions_[source.role]]);
  }
  shape.out = outLayout_.place(0, sizes.q).strides;
  if (hasFp4Output()) shape.blocks.out = outScalesLayout_.place(0, sizes.q).strides;
  if (fp4Cache_) {
    shape.blocks.k = kScalesLayout_.place(0, sizes.kv).strides;
    shape.blocks.v = vScalesLayout_.place(0, sizes.kv).strides;
  }

  const auto input = [&](Role role) -> const Shape& { return inputs[positions_[role]]; };
  if (has(kKeyMask)) shape.keyMaskBatchStride = broadcastStride(input(kKeyMask), 0);
  if (has(kTreeMask)) shape.treeMaskBatchStride = broadcastStride(input(kTreeMask), 0);
  if (has(kMaskBits)) {
    shape.maskBits = broadcastStrides(input(kMaskBits));
    shape.maskTiles = broadcastStrides(input(kMaskTiles));
  }
  if (has(kBias)) {
    shape.bias = broadcastStrides(input(kBias));
    shape.biasKeyStride = broadcastStride(input(kBias), 3);
  }
  return launch;
}

AttentionBuffers AttentionNode::buffersOf(const AttentionLaunch& launch, const void* const* inputs,
                                          void* const* outputs, void* workspace) const {
  const auto input = [&](Role role) { return has(role) ? inputs[positions_[role]] : nullptr; };
  const auto part = [&](size_t index) {
    const Role role = sources_[index].role;
    const void* address = static_cast<const char*>(input(role)) + launch.byteOffsets[index];
    if (index == 0 || launch.problem.shape.kvLen > 0) checkAligned(nameOf(role), address);
    return address;
  };
  AttentionBuffers buffers;
  buffers.q = part(0);
  buffers.k = part(1);
  buffers.v = part(2);
  buffers.out = outputs[0];
  checkAligned("output", buffers.out);
  buffers.lse = attributes_.outputLse ? static_cast<float*>(outputs[1]) : nullptr;
  buffers.kvLengths = static_cast<const int32_t*>(input(kKvLengths));
  buffers.keyMask = static_cast<const int32_t*>(input(kKeyMask));
  buffers.maskBits = static_cast<const uint32_t*>(input(kMaskBits));
  buffers.maskTiles = static_cast<const int32_t*>(input(kMaskTiles));
  buffers.bias = input(kBias);
  buffers.alibiSlopes = static_cast<const float*>(input(kAlibiSlopes));
  buffers.sinks = static_cast<const float*>(input(kSinks));
  buffers.qOffsets = static_cast<const int32_t*>(input(kQOffsets));
  if (!has(kPageTable)) {
    buffers.kvOffsets =
        static_cast<const int32_t*>(input(has(kKvOffsets) ? kKvOffsets : kQOffsets));
  }
  buffers.pageTable = static_cast<const int32_t*>(input(kPageTable));
  buffers.treeMask = static_cast<const uint32_t*>(input(kTreeMask));
  buffers.workspace = workspace;

  ScaleBuffers& scales = buffers.scales;
  scales.q = static_cast<const float*>(input(kQScale));
  scales.k = static_cast<const float*>(input(kKScale));
  scales.v = static_cast<const float*>(input(kVScale));
  scales.out = static_cast<const float*>(input(kOutScale));
  scales.qBlocks = input(kQBlockScales);
  scales.kBlocks = input(kKBlockScales);
  scales.vBlocks = input(isLatent() ? kKBlockScales : kVBlockScales);
  if (fp4Cache_ && launch.problem.shape.kvLen > 0) {
    checkAligned(nameOf(kKBlockScales), scales.kBlocks);
    checkAligned(nameOf(kVBlockScales), scales.vBlocks);
  }
  if (hasFp4Output()) {
    scales.outBlocks = static_cast<uint8_t*>(outputs[outputCount() - 1]);
    checkAligned("the output's block scales", scales.outBlocks);
  }
  return buffers;
}

}  // namespace fmha::trt
