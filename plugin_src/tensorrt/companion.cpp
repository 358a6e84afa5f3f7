// libtrt_fmha_register.so, for programs that only dlopen a plugin library. When it is loaded, it
// hands the main library beside it to the global registry of every TensorRT in the process.
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "tensorrt/abi.h"

namespace fmha::trt {
namespace {

constexpr const char* kRuntimes[] = {"libnvinfer.so.11", "libnvinfer.so.10",
                                     "libnvinfer_lean.so.11", "libnvinfer_lean.so.10"};

void complain(const char* subject, const char* problem) {
  std::fprintf(stderr, "[trt-fmha] the plugins are not registered: %s %s\n", subject, problem);
}

// Follows links first, so that a link to the companion alone is enough.
bool findMainLibrary(char (&path)[PATH_MAX]) {
  Dl_info info;
  char own[PATH_MAX];
  if (dladdr(kRuntimes, &info) == 0 || realpath(info.dli_fname, own) == nullptr) return false;
  *std::strrchr(own, '/') = '\0';
  return std::snprintf(path, sizeof path, "%s/%s", own, FMHA_MAIN_LIBRARY) < PATH_MAX;
}

void registerWith(void* runtime, const char* name, const char* path) {
  const auto slots = registrySlots(versionOf(runtime));
  const auto getRegistry = reinterpret_cast<void* (*)()>(dlsym(runtime, "getPluginRegistry"));
  void* registry = slots && getRegistry != nullptr ? getRegistry() : nullptr;
  if (registry == nullptr) return complain(name, "has no known registry: use TensorRT 10 or 11");
  // A second load would fail as a duplicate.
  if (callSlot<void*>(registry, slots->getCreator, "FmhaAttention", "1", "") != nullptr) return;
  if (callSlot<void*>(registry, slots->loadLibrary, path) == nullptr) {
    complain(path, "could not be loaded: keep it in the same folder as libtrt_fmha_register.so");
  }
}

__attribute__((constructor)) void registerPlugins() {
  char path[PATH_MAX];
  if (!findMainLibrary(path)) return complain(FMHA_MAIN_LIBRARY, "could not be located");
  // By name, as the pip packages load TensorRT with local scope, where no global lookup finds it.
  bool found = false;
  for (const char* name : kRuntimes) {
    if (void* runtime = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) {
      registerWith(runtime, name, path);
      found = true;
    }
  }
  if (found) return;
  // Under LD_PRELOAD this runs before the program has loaded TensorRT.
  for (const char* name : kRuntimes) {
    if (void* runtime = dlopen(name, RTLD_LAZY)) return registerWith(runtime, name, path);
  }
  complain("TensorRT 10 or 11", "was not found: load it first, or put it on LD_LIBRARY_PATH");
}

}  // namespace
}  // namespace fmha::trt
