// The part of AttentionNode that turns attributes, types, shapes and addresses into a launch.
#include <algorithm>

#include "dispatch/plan.h"
#include "tensorrt/attention_node.h"
#include "tensorrt/quantised.h"
#include "tensorrt/sequences.h"

namespace fmha::trt {
namespace {

int32_t shiftOf(int32_t block) { return block == 0 ? 0 : __builtin_ctz(block); }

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

// The longest sequence that an axis serves.
int32_t broadcastLimit(const Dim& size) {
  return size.value() == 1 || size.value() > kMaxLength ? kMaxLength : narrow(size);
}

}  // namespace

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
  problem.deviceScales = has(kQScale) || has(kKScale) || has(kVScale) || has(kOutScale);
  problem.wideningBytes = int64_t{a.wideningMib} << 20;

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
  problem.shape.batch = most('b', sources_[0]);
  if (has(kQOffsets)) {
    const Shape& offsets = largest[positions_[kQOffsets]];
    problem.shape.batch = static_cast<int32_t>(bounded(offsets.empty() ? -1 : offsets[0].value()));
  }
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
    shape.biasQueries = broadcastLimit(input(kBias)[2]);
    shape.biasKeys = broadcastLimit(input(kBias)[3]);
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
