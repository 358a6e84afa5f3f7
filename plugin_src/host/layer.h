// Calls any IPluginV3 in the order that TensorRT does. Every method throws Error on failure.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "host/expression.h"

namespace fmha::host {

using PluginPointer = std::unique_ptr<nv::IPluginV3>;

// An engine of one layer. The constructor builds, serialises and deserialises it, with no timing.
class Layer {
 public:
  Layer(nv::IPluginCreatorV3One& creator, const nv::PluginFieldCollection& fields,
        std::vector<nv::DynamicPluginTensorDesc> inputs);

  int inputCount() const { return inputCount_; }
  int outputCount() const { return static_cast<int>(outputShapes_.size()); }
  size_t workspaceBytes() const { return workspaceBytes_; }
  const nv::PluginFieldCollection& serializedFields() const { return serialized_; }

  // The inputs and then the outputs, for input shapes that must lie within the built bounds.
  std::vector<nv::PluginTensorDesc> tensorsFor(const nv::Dims* inputShapes) const;

  // What an engine built for just these shapes would need.
  size_t workspaceBytesFor(const nv::Dims* inputShapes) const;

  PluginPointer attach() const;

 private:
  PluginPointer addToNetwork(nv::IPluginCreatorV3One& creator,
                             const nv::PluginFieldCollection& fields);
  void inferShapes(nv::IPluginV3& plugin);
  void checkFormats(nv::IPluginV3& plugin) const;
  void configure(nv::IPluginV3& plugin) const;
  int32_t chooseTactic(nv::IPluginV3& plugin) const;
  void serialize(nv::IPluginV3& plugin, int32_t tactic);

  int inputCount_;
  std::vector<nv::DynamicPluginTensorDesc> tensors_;  // the inputs and then the outputs
  ExpressionBuilder expressions_;
  std::vector<nv::DimsExprs> outputShapes_;
  size_t workspaceBytes_ = 0;
  std::deque<std::string> storage_;  // the names and data of `fields_`
  std::vector<nv::PluginField> fields_;
  nv::PluginFieldCollection serialized_{};
  PluginPointer built_, plugin_;  // before and after serialising
};

// An execution context. It must not outlive its layer, and its calls must not overlap.
class Context {
 public:
  explicit Context(const Layer& layer);

  void setShapes(const nv::Dims* inputShapes);
  void enqueue(const void* const* inputs, void* const* outputs, void* workspace,
               cudaStream_t stream);

 private:
  void announceShapes();

  const Layer& layer_;
  PluginPointer plugin_;
  nv::IPluginV3OneRuntime& runtime_;
  std::vector<nv::PluginTensorDesc> tensors_;  // empty until shapes are accepted
  std::vector<const void*> addresses_;         // of the inputs, in the last enqueue
};

}  // namespace fmha::host
