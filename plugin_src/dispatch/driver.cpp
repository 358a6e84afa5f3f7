#include "dispatch/driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <string>

#include "base/error.h"
#include "dispatch/variant.h"

namespace fmha {
namespace {

struct Loaded {
  Driver functions;
  std::string problem;  // empty on success
};

Loaded load() {
  Loaded loaded;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    loaded.problem = concat("cannot open the CUDA driver (", dlerror(), ")");
    return loaded;
  }
#define FMHA_QUOTE(name) #name
#define FMHA_RESOLVE(name)                                                                       \
  loaded.functions.name = reinterpret_cast<decltype(&::name)>(dlsym(library, FMHA_QUOTE(name))); \
  if (loaded.functions.name == nullptr) loaded.problem = "the CUDA driver lacks " #name;
  FMHA_DRIVER_FUNCTIONS(FMHA_RESOLVE)
#undef FMHA_RESOLVE
#undef FMHA_QUOTE
  return loaded;
}

const Loaded& loaded() {
  static const Loaded once = load();
  return once;
}

}  // namespace

const Driver& driver() {
  if (!loaded().problem.empty()) {
    const auto& all = variants();
    const auto least = std::min_element(all.begin(), all.end(), [](const auto& a, const auto& b) {
      return a.driver.cuda < b.driver.cuda;
    });
    fail(loaded().problem, ": install ", all.empty() ? "today's driver" : least->driver.name,
         " or later");
  }
  return loaded().functions;
}

bool hasCurrentContext() {
  CUcontext context = nullptr;
  const auto getCurrent = loaded().functions.cuCtxGetCurrent;
  return getCurrent != nullptr && getCurrent(&context) == CUDA_SUCCESS && context != nullptr;
}

StreamContext::StreamContext(void* stream) {
  if (hasCurrentContext()) return;
  check(driver().cuStreamGetCtx(static_cast<CUstream>(stream), &pushed_),
        "find a CUDA context for this thread (call cudaSetDevice on it, or use a stream other "
        "than the default one)");
  check(driver().cuCtxPushCurrent(pushed_), "use the stream's CUDA context");
}

StreamContext::~StreamContext() {
  if (pushed_ != nullptr) loaded().functions.cuCtxPopCurrent(&pushed_);
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().cuGetErrorString(result, &text);
  fail("could not ", action, ": ", text == nullptr ? "unknown error" : text, " (CUDA error ",
       static_cast<int>(result), ")");
}

}  // namespace fmha
