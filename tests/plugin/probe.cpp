// Stands in for the dispatcher, and records each launch as a line of JSON.
#include "base/error.h"
#include "dispatch/gemm_runner.h"
#include "dispatch/plan.h"
#include "dispatch/runner.h"
#include "tensorrt/plugin.h"

namespace fmha {
namespace {

std::string launches;

template <typename Number>
std::string json(Number value) {
  return concat(value);
}

template <typename Element>
std::string json(Element* address) {
  return concat(reinterpret_cast<uintptr_t>(address));
}

std::string json(DType type) { return concat(static_cast<int>(type)); }
std::string json(Strides s) { return concat("[", s.batch, ",", s.head, ",", s.token, "]"); }
std::string json(gemm::MatrixStrides s) { return concat("[", s.batch, ",", s.row, "]"); }

}  // namespace

#define ENTRY(owner, member) "\"" #member "\":" + json(owner.member) + ","

struct AttentionRunner::State {};
AttentionRunner::AttentionRunner() = default;
AttentionRunner::~AttentionRunner() = default;
void AttentionRunner::attach() {}
struct HelperRunner::State {};
HelperRunner::HelperRunner() = default;
HelperRunner::~HelperRunner() = default;
void checkSupported(const Problem&) {}
size_t workspaceBytes(const Problem&) { return 0; }
void copyOnDevice(void*, const void*, size_t, void*) {}

void AttentionRunner::run(const Problem& p, const AttentionBuffers& b, void* stream) {
  const AttentionShape& s = p.shape;
  // clang-format off
  launches += "{\"problem\":{" ENTRY(p, type) ENTRY(p, kvType)
      ENTRY(p, quantize) ENTRY(p, kvLengths) ENTRY(p, keyMask)
      ENTRY(p, packedMask) ENTRY(p, bias) ENTRY(p, alibi) ENTRY(p, sinks) ENTRY(p, offsets)
      "\"lse\":" + json(p.lse) + "},\"shape\":{" ENTRY(s, batch) ENTRY(s, qLen) ENTRY(s, kvLen)
      ENTRY(s, heads) ENTRY(s, kvHeads) ENTRY(s, headSize) ENTRY(s, vHeadSize)
      ENTRY(s, bottomRight) ENTRY(s, windowLeft) ENTRY(s, windowRight) ENTRY(s, chunkSize)
      ENTRY(s, scale) ENTRY(s, softcap) ENTRY(s, probScale) ENTRY(s, outScale) ENTRY(s, biasType)
      ENTRY(s, q) ENTRY(s, k) ENTRY(s, v) ENTRY(s, out) ENTRY(s, bias) ENTRY(s, maskBits)
      ENTRY(s, maskTiles) ENTRY(s, biasKeyStride) ENTRY(s, biasQueries) ENTRY(s, biasKeys)
      ENTRY(s, outType)
      "\"keyMaskBatchStride\":" + json(s.keyMaskBatchStride) + "},\"buffers\":{" ENTRY(b, q)
      ENTRY(b, k) ENTRY(b, v) ENTRY(b, out) ENTRY(b, lse) ENTRY(b, kvLengths) ENTRY(b, keyMask)
      ENTRY(b, maskBits) ENTRY(b, maskTiles) ENTRY(b, bias) ENTRY(b, alibiSlopes) ENTRY(b, sinks)
      ENTRY(b, qOffsets) "\"kvOffsets\":" + json(b.kvOffsets) + "},\"blocks\":{" ENTRY(s.blocks, k)
      ENTRY(s.blocks, v) ENTRY(s.blocks, out) ENTRY(s.blocks, qShift) ENTRY(s.blocks, kShift)
      "\"vShift\":" + json(s.blocks.vShift) + "},\"scales\":{" ENTRY(b.scales, q) ENTRY(b.scales, k)
      ENTRY(b.scales, v) ENTRY(b.scales, out) ENTRY(b.scales, qBlocks) ENTRY(b.scales, kBlocks)
      ENTRY(b.scales, vBlocks) "\"outBlocks\":" + json(b.scales.outBlocks) +
      "},\"stream\":" + json(stream) + "}\n";
  // clang-format on
}

void HelperRunner::run(const AppendParams& p, void*) {
  // clang-format off
  const auto part = [](const AppendPart& a) {
    return "{" ENTRY(a, tokens) ENTRY(a, cache) ENTRY(a, blockScales) ENTRY(a, scale)
        ENTRY(a, from) ENTRY(a, toScales) "\"to\":" + json(a.to) + "}";
  };
  launches += "{" ENTRY(p, batch) ENTRY(p, tokens) ENTRY(p, capacity) "\"k\":" + part(p.k) +
      ",\"v\":" + part(p.v) + "}\n";
  // clang-format on
}

struct gemm::Runner::State {};
gemm::Runner::Runner() = default;
gemm::Runner::~Runner() = default;

void gemm::Runner::run(const Problem& p, const Buffers& b, void*) {
  const Shape& s = p.shape;
  // clang-format off
  launches += "{\"shape\":{" ENTRY(s, batch) ENTRY(s, tokens) ENTRY(s, channels) ENTRY(s, depth)
      ENTRY(s, activations) ENTRY(s, weights) ENTRY(s, activationScales) ENTRY(s, weightScales)
      ENTRY(s, out) ENTRY(s, outScales) ENTRY(s, outChannelStride) ENTRY(s, factorStrides[0])
      ENTRY(s, factorStrides[1]) "\"scale\":" + json(s.scale) + "},\"buffers\":{"
      ENTRY(b, activations) ENTRY(b, weights) ENTRY(b, activationScales) ENTRY(b, weightScales)
      ENTRY(b, factors[0]) ENTRY(b, factors[1]) "\"offsets\":" + json(b.offsets) + "}}\n";
  // clang-format on
}

void HelperRunner::run(const PackMaskParams& p, void* stream) {
  // clang-format off
  launches += "{" ENTRY(p, mask) ENTRY(p, bits) ENTRY(p, tiles) ENTRY(p, matrices) ENTRY(p, rows)
      ENTRY(p, keys) "\"stream\":" + json(stream) + "}\n";
  // clang-format on
}

}  // namespace fmha

extern "C" __attribute__((visibility("default"))) const char* takeLaunches() {
  static std::string taken;
  taken = std::move(fmha::launches);
  fmha::launches.clear();
  return taken.c_str();
}

// What a weakly typed builder asks: whether Q may have another type than it has in the network.
extern "C" __attribute__((visibility("default"))) bool mayConvert(
    const nv::PluginFieldCollection* fields, nv::DataType declared, nv::DataType offered) {
  const auto buildOf = [](nv::IPluginV3& plugin) {
    return static_cast<nv::IPluginV3OneBuild*>(
        plugin.getCapabilityInterface(nv::PluginCapabilityType::kBUILD));
  };
  fmha::trt::Creator creator(fmha::trt::kAttentionKind);
  std::unique_ptr<nv::IPluginV3> plugin(
      creator.createPlugin("", fields, nv::TensorRTPhase::kBUILD));
  nv::DataType types[] = {declared, declared, declared}, output;
  buildOf(*plugin)->getOutputDataTypes(&output, 1, types, 3);
  plugin.reset(plugin->clone());
  nv::DynamicPluginTensorDesc q{};
  q.desc.type = offered;
  return buildOf(*plugin)->supportsFormatCombination(0, &q, 3, 1);
}
