// FmhaPackMask.
#include <optional>

#include "base/error.h"
#include "dispatch/runner.h"
#include "tensorrt/operator.h"

namespace fmha::trt {
namespace {

class PackMask final : public Operator {
 public:
  std::unique_ptr<Operator> clone() const override { return std::make_unique<PackMask>(); }
  void serialize(FieldList&) const override {}

  int inputCount() const override { return 1; }
  int outputCount() const override { return 2; }

  void checkTypes(const Types& inputs) const override {
    if (inputs[0] != nv::DataType::kINT32)
      fail("the mask is ", nameOf(inputs[0]), ": cast it to INT32");
  }

  Types outputTypes(const Types&) const override {
    return {nv::DataType::kINT32, nv::DataType::kINT32};
  }

  std::vector<Shape> outputShapes(const std::vector<Shape>& inputs) const override {
    const Shape& mask = inputs[0];
    if (mask.size() != 4) {
      fail("the mask has the shape ", mask,
           ": it must be [batch or 1, heads or 1, queries or 1, keys]");
    }
    return {{mask[0], mask[1], mask[2], mask[3].ceilDiv(kMaskWordBits)},
            {mask[0], mask[1], mask[2].ceilDiv(kMaskTile), mask[3].ceilDiv(kMaskTile)}};
  }

  void attach() override { runner_.emplace(); }

  void prepare(const Types&, const std::vector<Shape>& inputs) override {
    const Shape& mask = inputs[0];
    params_.matrices = mask[0].value() * mask[1].value();
    params_.rows = static_cast<int32_t>(mask[2].value());
    params_.keys = static_cast<int32_t>(mask[3].value());
  }

  void checkDevice() const override { loadHelper(Family::kPackMask); }

  void enqueue(const void* const* inputs, void* const* outputs, void*,
               cudaStream_t stream) override {
    params_.mask = static_cast<const int32_t*>(inputs[0]);
    params_.bits = static_cast<uint32_t*>(outputs[0]);
    params_.tiles = static_cast<int32_t*>(outputs[1]);
    if (!runner_) attach();
    runner_->run(params_, stream);
  }

 private:
  PackMaskParams params_;
  std::optional<HelperRunner> runner_;
};

void declarePackMask(FieldList&) {}
std::unique_ptr<Operator> createPackMask(FieldReader&) { return std::make_unique<PackMask>(); }

}  // namespace

const OperatorKind kPackMaskKind{"FmhaPackMask", declarePackMask, createPackMask};

}  // namespace fmha::trt
