// The questions that trt_fmha_plugin/runtime/support.py asks of the library. Each function returns
// 0 and sets `answer` to JSON, or returns 1 and sets it to the reason for a refusal. The text lasts
// until the thread's next question.
#include "base/error.h"
#include "dispatch/plan.h"
#include "dispatch/runner.h"
#include "tensorrt/attention_node.h"
#include "tensorrt/gemm_node.h"

namespace fmha::trt {
namespace {

template <typename Question>
int32_t ask(const char** answer, Question question) noexcept {
  thread_local std::string text;
  int32_t status = 0;
  try {
    text = question();
  } catch (const std::exception& error) {
    text = error.what();
    status = 1;
  }
  *answer = text.c_str();
  return status;
}

const char* numpyName(DType type) {
  if (type == DType::kE4M3) return "float8_e4m3fn";
  return type == DType::kE2M1 ? "float4_e2m1fn" : nameOf(type);
}

std::string jsonOf(const Variant& variant) {
  const Tile& tile = variant.tile;
  return concat(std::boolalpha, R"({"name":")", variant.name, R"(","family":")",
                nameOf(variant.family), R"(","sm":)", variant.sm, R"(,"ptx":)", variant.ptx,
                R"(,"dtype":")", numpyName(tile.type), R"(","kv_dtype":")", numpyName(tile.kvType),
                R"(","head_size":)", tile.headSize, R"(,"v_head_size":)", tile.vHeadSize,
                R"(,"rows":)", tile.rows, R"(,"keys":)", tile.keys, R"(,"warps":)", tile.warps,
                R"(,"stages":)", tile.stages, R"(,"scored":)", tile.scoreMod, R"(,"options":)",
                tile.options, R"(,"registers":)", variant.registers, R"(,"least_cuda":)",
                variant.driver.cuda, R"(,"least_driver":")", variant.driver.name, R"("})");
}

std::string jsonOf(const Plan& plan) {
  return concat(R"({"variant":)", jsonOf(*plan.variant), R"(,"blocks":)", plan.blocks * plan.parts,
                R"(,"threads":)", plan.threads, R"(,"shared_bytes":)", plan.sharedBytes,
                R"(,"microseconds":)", plan.microseconds, R"(,"teams":)", plan.split.count,
                R"(,"ranks":)", plan.split.ranks, R"(,"paired":)",
                plan.split.multicast ? "true" : "false", "}");
}

template <typename Item>
std::string jsonOf(const std::vector<Item>& items) {
  std::string text;
  for (const Item& item : items) text += (text.empty() ? "" : ",") + jsonOf(item);
  return "[" + text + "]";
}

template <typename Node = AttentionNode>
Node nodeOf(const nv::PluginFieldCollection* fields) {
  FieldReader reader(fields, nv::TensorRTPhase::kBUILD);
  Node node(reader);
  reader.finish();
  return node;
}

Types checkedTypes(const AttentionNode& node, const nv::DataType* types) {
  const Types inputs = node.inputTypes({types[0], types[1], types[2]}, types[3]);
  node.checkTypes(inputs);
  return inputs;
}

template <typename Node>
std::vector<Shape> checkedShapes(const Node& node, const nv::Dims* dims) {
  std::vector<Shape> shapes;
  for (int index = 0; index < node.inputCount(); ++index) {
    checkSize(shapes.emplace_back(shapeOf(dims[index])));
  }
  for (const Shape& shape : node.outputShapes(shapes)) checkSize(shape);
  return shapes;
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int32_t trtFmhaVariants(const char** answer) {
  return ask(answer, [] { return jsonOf(variants()); });
}

// Whether an FmhaAttention node with these attributes can be built. `types` are those of Q, K, V
// and a bias.
extern "C" int32_t trtFmhaCheckTypes(const char** answer, const nv::PluginFieldCollection* fields,
                                     const nv::DataType* types) {
  return ask(answer, [&] {
    const AttentionNode node = nodeOf(fields);
    checkedTypes(node, types);
    return "null";
  });
}

// The plans for such a node with one shape per input, on a typical GPU of `sm`, or with 0 on the
// GPU of the current context.
extern "C" int32_t trtFmhaPlansOfTypes(const char** answer, const nv::PluginFieldCollection* fields,
                                       const nv::DataType* types, const nv::Dims* dims,
                                       int32_t sm) {
  return ask(answer, [&] {
    const AttentionNode node = nodeOf(fields);
    const Types inputs = checkedTypes(node, types);
    const std::vector<Shape> shapes = checkedShapes(node, dims);
    const Device device = sm == 0 ? currentDevice() : typicalDevice(sm);
    return jsonOf(candidatePlans(node.launchOf(inputs, shapes).problem, device,
                                 Preference::fromEnvironment()));
  });
}

// These two are for Q, K and V of one type.
extern "C" int32_t trtFmhaCheck(const char** answer, const nv::PluginFieldCollection* fields,
                                nv::DataType type, nv::DataType biasType) {
  const nv::DataType types[] = {type, type, type, biasType};
  return trtFmhaCheckTypes(answer, fields, types);
}

extern "C" int32_t trtFmhaPlans(const char** answer, const nv::PluginFieldCollection* fields,
                                nv::DataType type, const nv::Dims* dims, int32_t sm,
                                nv::DataType biasType) {
  const nv::DataType types[] = {type, type, type, biasType};
  return trtFmhaPlansOfTypes(answer, fields, types, dims, sm);
}

// The plans for an FmhaBatchedGemm node.
extern "C" int32_t trtFmhaGemmPlans(const char** answer, const nv::PluginFieldCollection* fields,
                                    const nv::Dims* dims, int32_t sm) {
  return ask(answer, [&] {
    const auto node = nodeOf<GemmNode>(fields);
    const gemm::Problem problem = node.problemOf(checkedShapes(node, dims));
    const Device device = sm == 0 ? currentDevice() : typicalDevice(sm);
    return jsonOf(gemm::candidatePlans(problem, device, Preference::fromEnvironment()));
  });
}

#pragma GCC visibility pop

}  // namespace fmha::trt
