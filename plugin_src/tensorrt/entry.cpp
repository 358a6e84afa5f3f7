// What IPluginRegistry::loadLibrary looks for. It calls both more than once. The library never
// registers itself, as that would make loadLibrary fail; companion.cpp serves plain dlopen.
#include <iterator>

#include "tensorrt/log.h"
#include "tensorrt/plugin.h"

using namespace fmha::trt;

#pragma GCC visibility push(default)

extern "C" void setLoggerFinder(nv::ILoggerFinder* finder) { addLoggerFinder(finder); }

extern "C" nv::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  try {
    // Never destroyed: a registry may use them while the process exits.
    static nv::IPluginCreatorInterface* const creators[] = {
        new Creator(kAttentionKind), new Creator(kPackMaskKind), new Creator(kKvAppendKind),
        new Creator(kBatchedGemmKind)};
    count = static_cast<int32_t>(std::size(creators));
    return creators;
  } catch (const std::exception& error) {
    log(Severity::kERROR, "getCreators", error.what());
    count = 0;
    return nullptr;
  }
}

#pragma GCC visibility pop
