#include "host/library.h"

#include <dlfcn.h>

#include <string_view>

#include "base/error.h"

namespace fmha::host {
namespace {

thread_local LogCapture* activeCapture = nullptr;

struct Finder final : nv::ILoggerFinder {
  nv::ILogger* findLogger() override { return activeCapture; }
};

template <typename Function>
Function* entryPoint(void* library, const char* path, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) fail(path, " is not a TensorRT plugin library: it lacks ", name);
  return reinterpret_cast<Function*>(symbol);
}

}  // namespace

nv::IPluginCreatorV3One& findCreator(const char* path, const char* name, const char* version,
                                     const char* nameSpace) {
  static Finder finder;
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("cannot load the plugin library: ", dlerror());
  entryPoint<void(nv::ILoggerFinder*)>(library, path, "setLoggerFinder")(&finder);
  int32_t count = 0;
  nv::IPluginCreatorInterface* const* creators =
      entryPoint<nv::IPluginCreatorInterface* const*(int32_t&)>(library, path,
                                                                "getCreators")(count);
  std::string known;
  for (int32_t index = 0; index < count; ++index) {
    if (creators[index]->getInterfaceInfo().kind != std::string_view("PLUGIN CREATOR_V3ONE"))
      continue;
    auto& creator = static_cast<nv::IPluginCreatorV3One&>(*creators[index]);
    if (creator.getPluginName() == std::string_view(name) &&
        creator.getPluginVersion() == std::string_view(version) &&
        creator.getPluginNamespace() == std::string_view(nameSpace)) {
      return creator;
    }
    known += concat(known.empty() ? "" : ", ", creator.getPluginName(), " version ",
                    creator.getPluginVersion());
  }
  fail("the library has no plugin ", name, " version ", version, " in the namespace '", nameSpace,
       "': it has ", known);
}

LogCapture::LogCapture() { activeCapture = this; }
LogCapture::~LogCapture() { activeCapture = nullptr; }

void LogCapture::log(Severity severity, const char* message) noexcept {
  if (severity > Severity::kWARNING || text_.find(message) != text_.npos) return;
  text_.append(text_.empty() ? "" : "; ").append(message);
}

}  // namespace fmha::host

// A plugin asks the owner of a logger finder for this, to learn the logger's layout.
extern "C" __attribute__((visibility("default"))) int32_t getInferLibVersion() noexcept {
  return NV_TENSORRT_VERSION;
}
