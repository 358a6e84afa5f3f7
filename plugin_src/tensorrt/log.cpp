#include "tensorrt/log.h"

#include <array>
#include <cstdio>
#include <mutex>

#include "tensorrt/abi.h"

namespace fmha::trt {
namespace {

struct Finder {
  void* owner = nullptr;  // the runtime's library, held open so that `object` stays mapped
  void* object = nullptr;
  int slot = 0;
};

std::mutex findersMutex;
std::array<Finder, 8> finders;

std::array<Finder, 8> currentFinders() {
  const std::lock_guard lock(findersMutex);
  return finders;
}

}  // namespace

void addLoggerFinder(nv::ILoggerFinder* finder) noexcept {
  Dl_info info;
  if (finder == nullptr || dladdr(vtableOf(finder), &info) == 0) return;
  void* owner = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (owner == nullptr) return;
  if (const auto slot = loggerSlot(versionOf(owner))) {
    const std::lock_guard lock(findersMutex);
    for (Finder& entry : finders) {
      if (entry.owner != nullptr && entry.owner != owner) continue;
      const bool first = entry.owner == nullptr;
      entry = {owner, finder, *slot};
      if (first) return;
      break;
    }
  }
  dlclose(owner);
}

void log(Severity severity, const char* subject, const char* message) noexcept {
  char text[8192];
  std::snprintf(text, sizeof text, "%s: %s", subject, message);
  bool delivered = false;
  for (const Finder& finder : currentFinders()) {
    if (finder.object == nullptr) break;
    if (void* logger = callSlot<void*>(finder.object, finder.slot)) {
      callSlot<void, Severity, const char*>(logger, finder.slot, severity, text);
      delivered = true;
    }
  }
  if (!delivered && severity <= Severity::kWARNING) std::fprintf(stderr, "[trt-fmha] %s\n", text);
}

}  // namespace fmha::trt
