#include "dispatch/runner.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "dispatch/error.h"
#include "dispatch/factory.h"
#include "dispatch/family.h"

namespace fmha {
namespace {

// Padding can only make equal values look different, which costs a new plan and nothing else.
template <typename Plain>
bool sameBytes(const std::optional<Plain>& kept, const Plain& value) {
  return kept && std::memcmp(&*kept, &value, sizeof value) == 0;
}

template <typename Plain>
void keepBytes(std::optional<Plain>& kept, const Plain& value) {
  std::memcpy(&kept.emplace(), &value, sizeof value);
}

void launch(CUfunction kernel, const Plan& plan, void* argument, void* stream) {
  check(driver().cuLaunchKernel(kernel, plan.blocks, 1, 1, plan.threads, 1, 1, plan.sharedBytes,
                                static_cast<CUstream>(stream), &argument, nullptr),
        "launch a kernel");
}

}  // namespace

struct AttentionRunner::State {
  Preference preference = Preference::fromEnvironment();
  bool logs = false;
  Factory* factory = nullptr;
  uint32_t* counter = nullptr;
  std::optional<Problem> planned;
  std::optional<AttentionBuffers> bound;
  Plan plan;
  CUfunction kernel = nullptr;
  KernelArgument argument;

  ~State() { detach(); }

  void detach() {
    if (factory != nullptr) factory->giveBack(counter);
    factory = nullptr;
    planned.reset();
  }

  void attachTo(Factory& current) {
    if (factory == &current) return;
    detach();
    counter = current.takeCounter();
    factory = &current;
  }
};

AttentionRunner::AttentionRunner() : state_(std::make_unique<State>()) {
  const char* level = std::getenv("TRT_FMHA_LOG");
  state_->logs = level != nullptr && std::strcmp(level, "debug") == 0;
}

AttentionRunner::~AttentionRunner() = default;

void AttentionRunner::attach() {
  if (hasCurrentContext()) state_->attachTo(Factory::current());
}

void AttentionRunner::run(const Problem& problem, const AttentionBuffers& buffers, void* stream) {
  if (problem.shape.qLen == 0 || (problem.shape.batch == 0 && !problem.offsets)) return;
  State& state = *state_;
  state.attachTo(Factory::current());
  const Device& device = state.factory->device();
  if (!sameBytes(state.planned, problem)) {
    state.planned.reset();
    state.bound.reset();
    state.plan = choosePlan(problem, device, state.preference);
    state.kernel = state.factory->kernel(*state.plan.variant);
    keepBytes(state.planned, problem);
    if (state.logs) {
      std::fprintf(stderr, "[trt-fmha] %s: %s\n", describe(problem).c_str(),
                   describe(state.plan).c_str());
    }
  }
  if (!sameBytes(state.bound, buffers)) {
    state.bound.reset();
    const auto bind = state.plan.variant->family == Family::kGen ? gen::bind : bert::bind;
    bind(state.plan, problem, device, buffers, state.counter, state.argument);
    keepBytes(state.bound, buffers);
  }
  launch(state.kernel, state.plan, state.argument.bytes, stream);
}

void runPackMask(const PackMaskParams& params, void* stream) {
  const int64_t tiles =
      params.matrices * ceilDiv(params.rows, kMaskTile) * ceilDiv(params.keys, kMaskTile);
  if (tiles == 0) return;
  Factory& factory = Factory::current();
  for (const Variant* variant : imagesFor(factory.device())) {
    if (variant->family != Family::kPackMask) continue;
    const auto blocks = static_cast<unsigned>(std::min<int64_t>(tiles, 1 << 20));
    PackMaskParams argument = params;
    return launch(factory.kernel(*variant), {variant, blocks, kPackMaskThreads}, &argument, stream);
  }
  fail("no FmhaPackMask kernel runs on SM ", factory.device().sm,
       ": rebuild with this SM in TRT_FMHA_ARCHS");
}

Device currentDevice() { return Factory::current().device(); }

}  // namespace fmha
