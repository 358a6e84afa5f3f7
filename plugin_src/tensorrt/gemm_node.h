// What the attributes of an FmhaBatchedGemm node mean. docs/gemm.md defines them.
#pragma once

#include "dispatch/gemm.h"
#include "tensorrt/input_list.h"
#include "tensorrt/operator.h"

namespace fmha::trt {

struct GemmAttributes {
  std::string inputs = "a,b";
  std::string aLayout = "bmk", bLayout = "bnk", outLayout = "bmn";
  std::string outType;
  float aScale = 1, bScale = 1, outScale = 1;
  int32_t outputBlockScales = 0;

  template <typename Self, typename Visitor>
  static void visit(Self& self, Visitor& visitor) {
    visitor("inputs", self.inputs);
    visitor("a_layout", self.aLayout);
    visitor("b_layout", self.bLayout);
    visitor("out_layout", self.outLayout);
    visitor("out_type", self.outType, kRequired);
    visitor("a_scale", self.aScale);
    visitor("b_scale", self.bScale);
    visitor("out_scale", self.outScale);
    visitor("output_block_scales", self.outputBlockScales);
  }
};

// Every method throws Error to refuse.
class GemmNode {
 public:
  explicit GemmNode(FieldReader& fields);

  const GemmAttributes& attributes() const { return attributes_; }
  int inputCount() const { return inputs_.size(); }

  // Judges the leading inputs, as many as are given.
  void checkTypes(const Types& types) const;
  Types outputTypes() const;
  std::vector<Shape> outputShapes(const std::vector<Shape>& shapes) const;

  // For known shapes.
  gemm::Problem problemOf(const std::vector<Shape>& shapes) const;
  gemm::Buffers buffersOf(const void* const* inputs, void* const* outputs) const;

 private:
  enum Input {
    kA,
    kB,
    kAScale,
    kBScale,
    kOutScale,
    kABlockScales,
    kBBlockScales,
    kMOffsets,
    kNOffsets
  };

  // A or B, as the activations or as the weights.
  struct Operand {
    Input values, blockScales;
    std::string layout;
    char rows;  // its own axis
  };

  // By the letters of the layouts.
  struct Sizes {
    Dim b = 1, m, n, k;

    Dim& operator[](char axis) { return axis == 'b' ? b : axis == 'm' ? m : axis == 'n' ? n : k; }
  };

  bool has(int role) const { return inputs_.has(role); }
  bool isRagged() const { return has(kMOffsets) || has(kNOffsets); }
  Input offsets() const { return has(kNOffsets) ? kNOffsets : kMOffsets; }

  void checkLayouts() const;
  void checkScales() const;
  Sizes sizesOf(const std::vector<Shape>& shapes) const;

  // With the axes named in `inBlocks` counted in blocks.
  static Shape shapeIn(const std::string& layout, Sizes sizes, const std::string& inBlocks = "");

  GemmAttributes attributes_;
  InputList inputs_;
  Operand activations_, weights_;
  DType outType_;
};

}  // namespace fmha::trt
