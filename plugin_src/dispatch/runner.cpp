#include "dispatch/runner.h"

#include <algorithm>
#include <cstdio>
#include <optional>

#include "dispatch/error.h"
#include "dispatch/factory.h"
#include "dispatch/family.h"
#include "dispatch/launch.h"
#include "dispatch/quantise.h"

namespace fmha {
namespace {

struct Launch {
  Plan plan;
  CUfunction kernel = nullptr;
  KernelArgument argument;

  void adopt(const Plan& chosen, Factory& factory) {
    plan = chosen;
    kernel = factory.kernel(*plan.variant);
  }
  void start(bool early, void* stream) { launch(kernel, plan, early, argument.bytes, stream); }
};

}  // namespace

struct AttentionRunner::State {
  Preference preference = Preference::fromEnvironment();
  bool logs = isSet("TRT_FMHA_LOG", "debug");
  bool early = isSet("TRT_FMHA_PDL", "1");
  Factory* factory = nullptr;
  uint32_t* counter = nullptr;
  std::optional<Problem> planned;
  std::optional<AttentionBuffers> bound;
  Launch quantiser, attention;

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

AttentionRunner::AttentionRunner() : state_(std::make_unique<State>()) {}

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
    state.attention.adopt(choosePlan(problem, device, state.preference), *state.factory);
    if (problem.quantize) state.quantiser.adopt(quantise::plan(problem, device), *state.factory);
    keepBytes(state.planned, problem);
    if (state.logs) {
      std::fprintf(stderr, "[trt-fmha] %s: %s\n", describe(problem).c_str(),
                   describe(state.attention.plan).c_str());
    }
  }
  if (!sameBytes(state.bound, buffers)) {
    state.bound.reset();
    const Family family = state.attention.plan.variant->family;
    const auto bind = family == Family::kGen    ? gen::bind
                      : family == Family::kBert ? bert::bind
                                                : decode::bind;
    const AttentionBuffers read =
        problem.quantize ? quantise::bind(state.quantiser.plan, problem, device, buffers,
                                          state.counter, state.quantiser.argument)
                         : buffers;
    bind(state.attention.plan, attentionOf(problem), device, read, state.counter,
         state.attention.argument);
    keepBytes(state.bound, buffers);
  }
  if (problem.quantize) state.quantiser.start(state.early, stream);
  state.attention.start(state.early || problem.quantize, stream);
}

struct HelperRunner::State {
  Preference preference = Preference::fromEnvironment();
  bool early = isSet("TRT_FMHA_PDL", "1");
  Factory* factory = nullptr;
  Plan plan;
  CUfunction kernel = nullptr;

  // The kernel's blocks stride over the items.
  template <typename Params>
  void run(Family family, int64_t items, unsigned threads, Params params, void* stream) {
    if (items == 0) return;
    if (Factory& current = Factory::current(); factory != &current) load(family, current);
    plan.blocks = static_cast<unsigned>(std::min<int64_t>(items, 1 << 20));
    plan.threads = threads;
    launch(kernel, plan, early, &params, stream);
  }

  void load(Family family, Factory& current) {
    for (const Variant* variant : imagesFor(current.device(), preference)) {
      if (variant->family != family) continue;
      kernel = current.kernel(*variant);
      plan.variant = variant;
      factory = &current;
      return;
    }
    fail("no ", nameOf(family), " kernel runs on SM ", current.device().sm,
         ": rebuild with this SM in TRT_FMHA_ARCHS");
  }
};

HelperRunner::HelperRunner() : state_(std::make_unique<State>()) {}

HelperRunner::~HelperRunner() = default;

void HelperRunner::run(const PackMaskParams& params, void* stream) {
  const int64_t tiles =
      params.matrices * ceilDiv(params.rows, kMaskTile) * ceilDiv(params.keys, kMaskTile);
  state_->run(Family::kPackMask, tiles, kPackMaskThreads, params, stream);
}

void HelperRunner::run(const AppendParams& params, void* stream) {
  const int64_t sequences = params.qOffsets != nullptr ? std::min(params.batch, 1) : params.batch;
  state_->run(Family::kKvAppend, sequences * params.tokens, kAppendThreads, params, stream);
}

void copyOnDevice(void* to, const void* from, size_t bytes, void* stream) {
  check(driver().cuMemcpyDtoDAsync(reinterpret_cast<CUdeviceptr>(to),
                                   reinterpret_cast<CUdeviceptr>(from), bytes,
                                   static_cast<CUstream>(stream)),
        "copy a cache");
}

Device currentDevice() { return Factory::current().device(); }

}  // namespace fmha
