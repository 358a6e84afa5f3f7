// What the runners share.
#pragma once

#include <cstring>
#include <optional>

#include "dispatch/driver.h"
#include "dispatch/plan.h"

namespace fmha {

// Padding can only make equal values look different, which costs a new plan and nothing else.
template <typename Plain>
bool sameBytes(const std::optional<Plain>& kept, const Plain& value) {
  return kept && std::memcmp(&*kept, &value, sizeof value) == 0;
}

template <typename Plain>
void keepBytes(std::optional<Plain>& kept, const Plain& value) {
  std::memcpy(&kept.emplace(), &value, sizeof value);
}

bool isSet(const char* variable, const char* value);

// With `early` the kernel may start while the one before it still runs. Only code for SM 90 and
// later knows to wait for it.
void launch(CUfunction kernel, const Plan& plan, bool early, void* argument, void* stream);

}  // namespace fmha
