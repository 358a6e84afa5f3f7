#pragma once

#include "tensorrt/operator.h"

namespace fmha::trt {

// Makes the IPluginV3 of one kind of operator. Safe to call from several threads.
class Creator final : public nv::IPluginCreatorV3One {
 public:
  explicit Creator(const OperatorKind& kind);

  nv::IPluginV3* createPlugin(const char* layerName, const nv::PluginFieldCollection* fields,
                              nv::TensorRTPhase phase) noexcept override;
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return fieldNames_; }
  const char* getPluginName() const noexcept override { return kind_.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kPluginNamespace; }

 private:
  const OperatorKind& kind_;
  FieldList fields_;
  const nv::PluginFieldCollection* fieldNames_;
};

}  // namespace fmha::trt
