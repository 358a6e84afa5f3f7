// The few virtual slots that moved between TensorRT releases, chosen at run time so that one binary
// serves them all. A release that is not listed here is never called.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <optional>

namespace fmha::trt {

// 101601 for TensorRT 10.16.1, 10701 for TensorRT-RTX 1.7.1, 0 if `library` is neither.
inline int32_t versionOf(void* library) {
  const auto getVersion = reinterpret_cast<int32_t (*)()>(dlsym(library, "getInferLibVersion"));
  return getVersion != nullptr ? getVersion() : 0;
}

constexpr int32_t majorOf(int32_t version) { return version / 10000; }

// Of both ILoggerFinder::findLogger and ILogger::log.
constexpr std::optional<int> loggerSlot(int32_t version) {
  if (majorOf(version) == 10) return 0;
  if (majorOf(version) == 11 || (majorOf(version) == 1 && version >= 10700)) return 4;
  return std::nullopt;
}

// Of IPluginRegistry::loadLibrary and IPluginRegistry::getCreator.
struct RegistrySlots {
  int loadLibrary, getCreator;
};

constexpr std::optional<RegistrySlots> registrySlots(int32_t version) {
  if (majorOf(version) == 10) return RegistrySlots{10, 14};
  if (majorOf(version) == 11) return RegistrySlots{6, 10};
  return std::nullopt;
}

inline void** vtableOf(void* object) { return *static_cast<void***>(object); }

template <typename Result, typename... Arguments>
Result callSlot(void* object, int slot, Arguments... arguments) {
  using Method = Result (*)(void*, Arguments...);
  return reinterpret_cast<Method>(vtableOf(object)[slot])(object, arguments...);
}

}  // namespace fmha::trt
