// FmhaAttention.
#include <optional>

#include "dispatch/runner.h"
#include "tensorrt/attention_node.h"

namespace fmha::trt {
namespace {

class Attention final : public Operator {
 public:
  explicit Attention(std::shared_ptr<const AttentionNode> node) : node_(std::move(node)) {}

  std::unique_ptr<Operator> clone() const override { return std::make_unique<Attention>(node_); }
  void serialize(FieldList& fields) const override {
    AttentionAttributes::visit(node_->attributes(), fields);
  }

  int inputCount() const override { return node_->inputCount(); }
  int outputCount() const override { return node_->outputCount(); }
  void checkTypes(const Types& inputs) const override { node_->checkTypes(inputs); }
  Types outputTypes(const Types& inputs) const override { return node_->outputTypes(inputs); }
  std::vector<Shape> outputShapes(const std::vector<Shape>& inputs) const override {
    return node_->outputShapes(inputs);
  }

  size_t workspaceBytes(const Types& types, const std::vector<Shape>& largest) const override {
    return node_->workspaceBytes(types, largest);
  }

  void attach() override { runner_.emplace().attach(); }

  void prepare(const Types& types, const std::vector<Shape>& inputs) override {
    launch_ = node_->launchOf(types, inputs);
  }

  void checkDevice() const override { loadKernels(launch_.problem); }

  void enqueue(const void* const* inputs, void* const* outputs, void* workspace,
               cudaStream_t stream) override {
    if (!runner_) runner_.emplace();
    const AttentionBuffers buffers = node_->buffersOf(launch_, inputs, outputs, workspace);
    launch_.problem.biasMisaligned = reinterpret_cast<uintptr_t>(buffers.bias) % 16 != 0;
    runner_->run(launch_.problem, buffers, stream);
  }

 private:
  std::shared_ptr<const AttentionNode> node_;
  AttentionLaunch launch_;
  std::optional<AttentionRunner> runner_;
};

void declareAttention(FieldList& fields) {
  const AttentionAttributes defaults;
  AttentionAttributes::visit(defaults, fields);
}

std::unique_ptr<Operator> createAttention(FieldReader& fields) {
  return std::make_unique<Attention>(std::make_shared<const AttentionNode>(fields));
}

}  // namespace

const OperatorKind kAttentionKind{AttentionTable::kOpType, declareAttention, createAttention};

}  // namespace fmha::trt
