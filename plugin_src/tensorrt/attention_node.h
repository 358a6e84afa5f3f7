// An FmhaAttention node: its attributes, and what they and its tensors mean (docs/operators.md).
#pragma once

#include <array>
#include <optional>
#include <string>

#include "dispatch/problem.h"
#include "operator_tables.h"
#include "tensorrt/input_list.h"
#include "tensorrt/layout.h"
#include "tensorrt/operator.h"

namespace fmha::trt {

// Everything that a launch needs except addresses.
struct AttentionLaunch {
  Problem problem;
  std::array<int64_t, 3> byteOffsets{};  // of Q, K and V in their inputs
};

// Every method throws Error to refuse.
class AttentionNode : public AttentionTable {
 public:
  explicit AttentionNode(FieldReader& fields);

  const AttentionAttributes& attributes() const { return attributes_; }
  int inputCount() const { return positions_.size(); }
  int outputCount() const { return 1 + attributes_.outputLse + hasFp4Output(); }

  // The inputs' types when Q, K, V and a bias have these.
  Types inputTypes(const QkvTypes& qkv, nv::DataType biasType) const;
  void checkTypes(const Types& inputs) const;
  Types outputTypes(const Types& inputs) const;
  std::vector<Shape> outputShapes(const std::vector<Shape>& inputs) const;
  size_t workspaceBytes(const Types& types, const std::vector<Shape>& largest) const;

  // For known shapes that passed the checks above.
  AttentionLaunch launchOf(const Types& types, const std::vector<Shape>& inputs) const;
  AttentionBuffers buffersOf(const AttentionLaunch& launch, const void* const* inputs,
                             void* const* outputs, void* workspace) const;

 private:
  // The input that holds Q, K or V.
  struct Source {
    Role role;
    Layout layout;
    size_t part;
  };

  struct Sizes {
    Extent q, kv;   // with pages, `kv` is the pool's
    Dim keys;       // of one sequence, or with offsets and no pages of all
    Dim sequences;  // the batch, whether it is an axis or comes from offsets
  };

  bool has(Role role) const { return positions_.has(role); }
  bool isLatent() const { return has(kK) && !has(kV); }
  bool hasBlocks() const { return attributes_.qBlock > 0; }
  bool hasFp4Output() const { return outType_ == DType::kE2M1; }
  Scaling scaling() const;
  void readInputs();
  void checkBlockScales() const;
  void readLayouts();
  std::vector<Types> typeForms() const;
  void checkScaling(const Problem& problem) const;
  Problem problemOf(const Types& types) const;
  Sizes sizesOf(const std::vector<Shape>& inputs) const;
  void checkOptionalShapes(const std::vector<Shape>& inputs, const Sizes& sizes) const;

  AttentionAttributes attributes_;
  InputList positions_;
  std::array<Source, 3> sources_;
  bool fp4Cache_ = false;
  std::optional<DType> outType_;
  Layout outLayout_;
  Layout kScalesLayout_, vScalesLayout_, outScalesLayout_;  // of FP4 tensors
};

inline const char* nameOf(AttentionTable::Role role) { return AttentionTable::kInputs[role].name; }

}  // namespace fmha::trt
