// What the runners share.
#pragma once

#include <cstring>
#include <optional>

#include "dispatch/factory.h"
#include "dispatch/family.h"

namespace fmha {

// The TRT_FMHA_* variables, as they are when this is constructed.
struct Settings {
  Settings();

  Preference preference;
  bool logs;   // each new plan
  bool early;  // see Launch::of()
};

// A plan with its loaded kernel.
struct Launch {
  Plan plan;
  CUfunction kernel = nullptr;

  // `early` asks for programmatic dependent launch. Only code for SM 90 and later knows to wait for
  // the kernel before it, and only drivers from CUDA 12.3 on can capture such a launch.
  static Launch of(Plan plan, Factory& factory, bool early);

  void start(void* argument, void* stream) const;
};

void logPlan(const std::string& problem, const Plan& plan);

// Remembers for what a runner last planned and bound its kernel's argument.
template <typename Problem, typename Buffers>
class PlanCache {
 public:
  void clear() { problem_.reset(); }

  // Calls plan() if the context or the problem has changed, and bind() if anything has. Whichever
  // throws is called again the next time.
  template <typename MakePlan, typename Bind>
  void update(const Factory& factory, const Problem& problem, const Buffers& buffers, MakePlan plan,
              Bind bind) {
    if (&factory != factory_) problem_.reset();
    factory_ = &factory;
    refresh(problem_, problem, [&] {
      buffers_.reset();
      plan();
    });
    refresh(buffers_, buffers, bind);
  }

 private:
  // Padding can only make equal values look different, which costs a new plan and nothing else.
  template <typename Plain, typename Action>
  static void refresh(std::optional<Plain>& kept, const Plain& value, Action action) {
    if (kept && std::memcmp(&*kept, &value, sizeof value) == 0) return;
    kept.reset();
    action();
    std::memcpy(&kept.emplace(), &value, sizeof value);
  }

  const Factory* factory_ = nullptr;
  std::optional<Problem> problem_;
  std::optional<Buffers> buffers_;
};

}  // namespace fmha
