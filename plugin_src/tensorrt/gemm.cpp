// FmhaBatchedGemm.
#include <optional>

#include "dispatch/gemm_runner.h"
#include "tensorrt/gemm_node.h"

namespace fmha::trt {
namespace {

class BatchedGemm final : public Operator {
 public:
  explicit BatchedGemm(const GemmNode& node) : node_(node) {}

  std::unique_ptr<Operator> clone() const override { return std::make_unique<BatchedGemm>(node_); }
  void serialize(FieldList& fields) const override {
    BatchedGemmAttributes::visit(node_.attributes(), fields);
  }

  int inputCount() const override { return node_.inputCount(); }
  int outputCount() const override { return 1 + node_.attributes().outputBlockScales; }
  void checkTypes(const Types& inputs) const override { node_.checkTypes(inputs); }
  Types outputTypes(const Types&) const override { return node_.outputTypes(); }
  std::vector<Shape> outputShapes(const std::vector<Shape>& inputs) const override {
    return node_.outputShapes(inputs);
  }

  void attach() override { runner_.emplace(); }

  void prepare(const Types&, const std::vector<Shape>& inputs) override {
    problem_ = node_.problemOf(inputs);
  }

  void checkDevice() const override { gemm::loadKernel(problem_); }

  void enqueue(const void* const* inputs, void* const* outputs, void*,
               cudaStream_t stream) override {
    if (!runner_) runner_.emplace();
    runner_->run(problem_, node_.buffersOf(inputs, outputs), stream);
  }

 private:
  GemmNode node_;
  gemm::Problem problem_;
  std::optional<gemm::Runner> runner_;
};

void declareGemm(FieldList& fields) {
  const BatchedGemmAttributes defaults;
  BatchedGemmAttributes::visit(defaults, fields);
}

std::unique_ptr<Operator> createGemm(FieldReader& fields) {
  return std::make_unique<BatchedGemm>(GemmNode(fields));
}

}  // namespace

const OperatorKind kBatchedGemmKind{BatchedGemmTable::kOpType, declareGemm, createGemm};

}  // namespace fmha::trt
