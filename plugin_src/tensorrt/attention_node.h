// An FmhaAttention node: its attributes, and what they and its tensors mean (docs/operators.md).
#pragma once

#include <array>
#include <optional>
#include <string>

#include "dispatch/problem.h"
#include "tensorrt/input_list.h"
#include "tensorrt/layout.h"
#include "tensorrt/operator.h"

namespace fmha::trt {

struct AttentionAttributes {
  std::string inputs = "q,k,v";
  int32_t numHeads = 0, numKvHeads = 0, headSize = 0, vHeadSize = 0;
  std::string qLayout = "bshd", kLayout = "bshd", vLayout = "bshd", outLayout = "bshd";
  float scale = 0;
  int32_t causal = 0;
  std::string alignment = "bottom_right";
  int32_t windowLeft = -1, windowRight = -1, chunkSize = 0;
  float softcap = 0;
  int32_t outputLse = 0;
  float probScale = 0, outScale = 1;
  float qScale = 1, kScale = 1, vScale = 1;
  std::string kvType, outType;
  int32_t qBlock = 0, kBlock = 0, vBlock = 0;

  template <typename Self, typename Visitor>
  static void visit(Self& self, Visitor& visitor) {
    visitor("inputs", self.inputs);
    visitor("num_heads", self.numHeads, kRequired);
    visitor("num_kv_heads", self.numKvHeads, kRequired);
    visitor("head_size", self.headSize, kRequired);
    visitor("v_head_size", self.vHeadSize, kRequired);
    visitor("q_layout", self.qLayout);
    visitor("k_layout", self.kLayout);
    visitor("v_layout", self.vLayout);
    visitor("out_layout", self.outLayout);
    visitor("scale", self.scale, kRequired);
    visitor("causal", self.causal);
    visitor("alignment", self.alignment);
    visitor("window_left", self.windowLeft);
    visitor("window_right", self.windowRight);
    visitor("chunk_size", self.chunkSize);
    visitor("softcap", self.softcap);
    visitor("output_lse", self.outputLse);
    visitor("prob_scale", self.probScale);
    visitor("out_scale", self.outScale);
    visitor.scaled("q_scale", self.qScale, 1.0f);
    visitor.scaled("k_scale", self.kScale, 1.0f);
    visitor.scaled("v_scale", self.vScale, 1.0f);
    visitor.scaled("kv_type", self.kvType, "");
    visitor.scaled("out_type", self.outType, "");
    visitor.scaled("q_block", self.qBlock, 0);
    visitor.scaled("k_block", self.kBlock, 0);
    visitor.scaled("v_block", self.vBlock, 0);
  }
};

enum Role {
  kQ,
  kK,
  kV,
  kKv,
  kQkv,
  kKvLengths,
  kKeyMask,
  kMaskBits,
  kMaskTiles,
  kBias,
  kAlibiSlopes,
  kSinks,
  kQOffsets,
  kKvOffsets,
  kPageTable,
  kTreeMask,
  kQScale,
  kKScale,
  kVScale,
  kOutScale,
  kQBlockScales,
  kKBlockScales,
  kVBlockScales,
  kRoleCount
};

using QkvTypes = std::array<nv::DataType, 3>;

// Everything that a launch needs except addresses.
struct AttentionLaunch {
  Problem problem;
  std::array<int64_t, 3> byteOffsets{};  // of Q, K and V in their inputs
};

// Every method throws Error to refuse.
class AttentionNode {
 public:
  explicit AttentionNode(FieldReader& fields);

  const AttentionAttributes& attributes() const { return attributes_; }
  int inputCount() const { return static_cast<int>(roles_.size()); }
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
  void readInputs();
  void checkBlockScales() const;
  void readLayouts();
  std::vector<Types> typeForms() const;
  // Of an input that is not a bias and does not hold Q, K or V.
  nv::DataType usualType(Role role) const;
  void checkScaling(const Problem& problem) const;
  Problem problemOf(const Types& types) const;
  Sizes sizesOf(const std::vector<Shape>& inputs) const;
  void checkOptionalShapes(const std::vector<Shape>& inputs, const Sizes& sizes) const;

  AttentionAttributes attributes_;
  std::vector<Role> roles_;
  InputList positions_;
  std::array<Source, 3> sources_;
  bool fp4Cache_ = false;
  std::optional<DType> outType_;
  Layout outLayout_;
  Layout kScalesLayout_, vScalesLayout_, outScalesLayout_;  // of FP4 tensors
};

const char* nameOf(Role role);

}  // namespace fmha::trt
