// Loads embedded kernels into one CUDA context, and owns what else belongs to that context.
#pragma once

#include <mutex>
#include <unordered_map>
#include <vector>

#include "dispatch/driver.h"
#include "dispatch/problem.h"
#include "dispatch/variant.h"

namespace fmha {

// Thread-safe. A factory is found by its context's id, which is never reused, so one whose context
// was destroyed is simply never asked again. Its modules and memory go with the context.
class Factory {
 public:
  // The factory of the calling thread's context.
  static Factory& current();

  const Device& device() const { return device_; }

  // Loads the kernel on first use, and lets it have all of the shared memory.
  CUfunction kernel(const Variant& variant);

  // kCounters device words that are zero. Giving them back calls no driver function.
  uint32_t* takeCounter();
  void giveBack(uint32_t* counter) noexcept;

 private:
  Factory();

  Device device_;
  std::mutex mutex_;
  std::unordered_map<const Variant*, CUfunction> kernels_;
  std::vector<uint32_t*> freeCounters_;
  size_t counters_ = 0;
};

}  // namespace fmha
