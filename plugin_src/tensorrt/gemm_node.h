// What the attributes of an FmhaBatchedGemm node mean. docs/gemm.md defines them.
#pragma once

#include "dispatch/gemm.h"
#include "operator_tables.h"
#include "tensorrt/input_list.h"
#include "tensorrt/operator.h"

namespace fmha::trt {

// Every method throws Error to refuse.
class GemmNode : public BatchedGemmTable {
 public:
  explicit GemmNode(FieldReader& fields);

  const BatchedGemmAttributes& attributes() const { return attributes_; }
  int inputCount() const { return inputs_.size(); }

  // Judges the leading inputs, as many as are given.
  void checkTypes(const Types& types) const;
  Types outputTypes() const;
  std::vector<Shape> outputShapes(const std::vector<Shape>& shapes) const;

  // For known shapes.
  gemm::Problem problemOf(const std::vector<Shape>& shapes) const;
  gemm::Buffers buffersOf(const void* const* inputs, void* const* outputs) const;

 private:
  // A or B, as the activations or as the weights.
  struct Operand {
    Role values, blockScales;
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
  Role offsets() const { return has(kNOffsets) ? kNOffsets : kMOffsets; }

  void checkLayouts() const;
  void checkScales() const;
  Sizes sizesOf(const std::vector<Shape>& shapes) const;

  // With the axes named in `inBlocks` counted in blocks.
  static Shape shapeIn(const std::string& layout, Sizes sizes, const std::string& inBlocks = "");

  BatchedGemmAttributes attributes_;
  InputList inputs_;
  Operand activations_, weights_;
  DType outType_;
};

}  // namespace fmha::trt
