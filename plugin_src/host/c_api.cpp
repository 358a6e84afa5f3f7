// The host's C interface, which trt_fmha_plugin/runtime/host.py binds. A function that can fail
// returns null on success, and otherwise the reason, which lasts until the thread's next failure.
#include <algorithm>

#include "host/layer.h"
#include "host/library.h"

using namespace fmha::host;

namespace {

// What the plugin logged says more than which of its methods failed.
template <typename Action>
const char* attempt(Action action) noexcept {
  const LogCapture log;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string reason;
    reason = log.text().empty() ? error.what() : log.text();
    return reason.c_str();
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* trtHostCreateLayer(Layer** layer, const char* library, const char* name,
                               const char* version, const char* nameSpace,
                               const nv::PluginFieldCollection* fields,
                               const nv::DynamicPluginTensorDesc* inputs, int32_t inputCount) {
  return attempt([&] {
    *layer = new Layer(findCreator(library, name, version, nameSpace), *fields,
                       {inputs, inputs + inputCount});
  });
}

void trtHostDestroyLayer(Layer* layer) { delete layer; }
int32_t trtHostOutputCount(const Layer* layer) { return layer->outputCount(); }
size_t trtHostWorkspaceBytes(const Layer* layer) { return layer->workspaceBytes(); }

const nv::PluginFieldCollection* trtHostSerializedFields(const Layer* layer) {
  return &layer->serializedFields();
}

const char* trtHostOutputs(const Layer* layer, const nv::Dims* inputShapes,
                           nv::PluginTensorDesc* outputs) {
  return attempt([&] {
    const std::vector<nv::PluginTensorDesc> tensors = layer->tensorsFor(inputShapes);
    std::copy(tensors.begin() + layer->inputCount(), tensors.end(), outputs);
  });
}

const char* trtHostWorkspaceBytesFor(const Layer* layer, const nv::Dims* inputShapes,
                                     size_t* bytes) {
  return attempt([&] { *bytes = layer->workspaceBytesFor(inputShapes); });
}

const char* trtHostCreateContext(Context** context, const Layer* layer) {
  return attempt([&] { *context = new Context(*layer); });
}

void trtHostDestroyContext(Context* context) { delete context; }

const char* trtHostSetShapes(Context* context, const nv::Dims* inputShapes) {
  return attempt([&] { context->setShapes(inputShapes); });
}

const char* trtHostEnqueue(Context* context, const void* const* inputs, void* const* outputs,
                           void* workspace, cudaStream_t stream) {
  return attempt([&] { context->enqueue(inputs, outputs, workspace, stream); });
}

}  // extern "C"
#pragma GCC visibility pop
