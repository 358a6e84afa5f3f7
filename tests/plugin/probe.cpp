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
void loadKernels(const Problem&) {}
void loadHelper(Family) {}
void gemm::loadKernel(const Problem&) {}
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

void HelperRunner::run(QkvAppendParams p, void* stream) { run(p.append, stream); }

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

namespace {

std::unique_ptr<nv::IPluginV3> attentionPlugin(const nv::PluginFieldCollection* fields) {
  fmha::trt::Creator creator(fmha::trt::kAttentionKind);
  return std::unique_ptr<nv::IPluginV3>(
      creator.createPlugin("", fields, nv::TensorRTPhase::kBUILD));
}

nv::IPluginV3OneBuild& buildOf(nv::IPluginV3& plugin) {
  return *static_cast<nv::IPluginV3OneBuild*>(
      plugin.getCapabilityInterface(nv::PluginCapabilityType::kBUILD));
}

}  // namespace

// What a weakly typed builder asks: whether Q, K, V and the output may have other types than Q, K
// and V have in the network.
extern "C" __attribute__((visibility("default"))) bool mayConvert(
    const nv::PluginFieldCollection* fields, const nv::DataType* declared,
    const nv::DataType* offered) {
  std::unique_ptr<nv::IPluginV3> plugin = attentionPlugin(fields);
  nv::DataType output;
  buildOf(*plugin).getOutputDataTypes(&output, 1, declared, 3);
  plugin.reset(plugin->clone());
  nv::DynamicPluginTensorDesc tensors[4] = {};
  for (int position = 0; position < 4; ++position) {
    tensors[position].desc.type = offered[position];
    if (!buildOf(*plugin).supportsFormatCombination(position, tensors, 3, 1)) return false;
  }
  return true;
}

// Gives onShapeChange one shape for Q, K, V and the output, and enqueue another. Returns how many
// of the two calls succeeded.
extern "C" __attribute__((visibility("default"))) int announceAndEnqueue(
    const nv::PluginFieldCollection* fields, const nv::Dims* announced, const nv::Dims* actual) {
  const std::unique_ptr<nv::IPluginV3> plugin = attentionPlugin(fields);
  auto& runtime = *static_cast<nv::IPluginV3OneRuntime*>(
      plugin->getCapabilityInterface(nv::PluginCapabilityType::kRUNTIME));
  const auto descs = [](const nv::Dims& dims) {
    return std::vector<nv::PluginTensorDesc>(
        3, {dims, nv::DataType::kHALF, nv::TensorFormat::kLINEAR, -1});
  };
  const std::vector<void*> addresses(3, reinterpret_cast<void*>(0x1000));
  if (runtime.onShapeChange(descs(*announced).data(), 3, descs(*announced).data(), 1)) return 0;
  return 2 - runtime.enqueue(descs(*actual).data(), descs(*actual).data(), addresses.data(),
                             addresses.data(), nullptr, nullptr);
}
