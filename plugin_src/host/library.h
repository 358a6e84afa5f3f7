// Loads plugin libraries as TensorRT's registry does, and collects what they log.
#pragma once

#include <string>

#include "tensorrt/api.h"

namespace fmha::host {

// Throws Error if the library or the creator is missing. The library stays loaded.
nv::IPluginCreatorV3One& findCreator(const char* path, const char* name, const char* version,
                                     const char* nameSpace);

// While one exists, it receives the warnings and errors that plugins log on its thread. At other
// times the host's finder has no logger, so a TensorRT in the same process keeps its messages.
class LogCapture final : public nv::ILogger {
 public:
  LogCapture();
  ~LogCapture() override;

  void log(Severity severity, const char* message) noexcept override;
  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

}  // namespace fmha::host
