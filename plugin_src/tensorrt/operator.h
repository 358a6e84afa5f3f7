// What an operator supplies. plugin.cpp turns it into an IPluginV3 and a creator.
#pragma once

#include <memory>
#include <vector>

#include "tensorrt/fields.h"
#include "tensorrt/tensor.h"

namespace fmha::trt {

constexpr const char* kPluginVersion = "1";
constexpr const char* kPluginNamespace = "";

using Types = std::vector<nv::DataType>;

// One node. Every method throws Error to refuse, and is given the right number of tensors.
class Operator {
 public:
  virtual ~Operator() = default;

  // A copy of the attributes, without what attach() and prepare() made.
  virtual std::unique_ptr<Operator> clone() const = 0;
  virtual void serialize(FieldList& fields) const = 0;

  virtual int inputCount() const = 0;
  virtual int outputCount() const = 0;

  // Judges the leading inputs, as many as are given.
  virtual void checkTypes(const Types& inputs) const = 0;
  virtual Types outputTypes(const Types& inputs) const = 0;

  // Checks what is known of the inputs' shapes, and derives the outputs'.
  virtual std::vector<Shape> outputShapes(const std::vector<Shape>& inputs) const = 0;

  // For inputs of these shapes, and for all smaller ones.
  virtual size_t workspaceBytes(const Types&, const std::vector<Shape>& /*largest*/) const {
    return 0;
  }

  // Takes what one execution context needs.
  virtual void attach() {}

  // Called after each change, with known shapes that passed the checks above.
  virtual void prepare(const Types& types, const std::vector<Shape>& inputs) = 0;

  // Fails unless this thread's GPU, if it has one, can run what was prepared. Some output is not
  // empty.
  virtual void checkDevice() const = 0;

  // Some output is not empty, and each tensor with elements has an address that suits its type.
  virtual void enqueue(const void* const* inputs, void* const* outputs, void* workspace,
                       cudaStream_t stream) = 0;
};

struct OperatorKind {
  const char* name;
  void (*declare)(FieldList& fields);
  std::unique_ptr<Operator> (*create)(FieldReader& fields);
};

extern const OperatorKind kAttentionKind;
extern const OperatorKind kPackMaskKind;
extern const OperatorKind kKvAppendKind;
extern const OperatorKind kBatchedGemmKind;

}  // namespace fmha::trt
