#include "dispatch/runner.h"

#include <algorithm>

#include "base/error.h"
#include "dispatch/factory.h"
#include "dispatch/family.h"
#include "dispatch/launch.h"
#include "dispatch/quantise.h"

namespace fmha {
namespace {

bool isEmpty(const Problem& problem) {
  return problem.shape.qLen == 0 || (problem.shape.batch == 0 && !problem.offsets);
}

const Variant& helperFor(Family family, const Device& device, const Preference& preference) {
  for (const Variant* variant : imagesFor(device, preference)) {
    if (variant->family == family) return *variant;
  }
  fail("no ", nameOf(family), " kernel runs on SM ", device.sm,
       ": rebuild with this SM in TRT_FMHA_ARCHS");
}

}  // namespace

struct AttentionRunner::State {
  Settings settings;
  Factory* factory = nullptr;
  uint32_t* counter = nullptr;
  PlanCache<Problem, AttentionBuffers> cache;
  Launch quantiser, attention;
  KernelArgument quantiserArgument, attentionArgument;

  ~State() { detach(); }

  void detach() {
    if (factory != nullptr) factory->giveBack(counter);
    factory = nullptr;
    cache.clear();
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
  if (isEmpty(problem)) return;
  const StreamContext context(stream);
  State& state = *state_;
  Factory& factory = Factory::current();
  state.attachTo(factory);
  const Device& device = factory.device();
  const auto plan = [&] {
    state.attention = Launch::of(choosePlan(problem, device, state.settings.preference), factory);
    if (problem.quantize) state.quantiser = Launch::of(quantise::plan(problem, device), factory);
    if (state.settings.logs) logPlan(describe(problem), state.attention.plan);
  };
  state.cache.update(factory, problem, buffers, plan, [&] {
    const Family family = state.attention.plan.variant->family;
    const auto bind = family == Family::kGen    ? gen::bind
                      : family == Family::kBert ? bert::bind
                                                : decode::bind;
    const AttentionBuffers read =
        problem.quantize ? quantise::bind(state.quantiser.plan, problem, device, buffers,
                                          state.counter, state.quantiserArgument)
                         : buffers;
    bind(state.attention.plan, attentionOf(problem), device, read, state.counter,
         state.attentionArgument);
  });
  const bool early = state.settings.early;
  if (problem.quantize) state.quantiser.start(early, &state.quantiserArgument, stream);
  state.attention.start(early || problem.quantize, &state.attentionArgument, stream);
}

struct HelperRunner::State {
  Settings settings;
  Factory* factory = nullptr;
  Launch launch;

  // The kernel's blocks stride over the items.
  template <typename Params>
  void run(Family family, int64_t items, unsigned threads, Params params, void* stream) {
    if (items == 0) return;
    const StreamContext context(stream);
    if (Factory& current = Factory::current(); factory != &current) {
      launch = Launch::of({&helperFor(family, current.device(), settings.preference)}, current);
      factory = &current;
    }
    launch.plan.blocks = static_cast<unsigned>(std::min<int64_t>(items, 1 << 20));
    launch.plan.threads = threads;
    launch.start(settings.early, &params, stream);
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

void loadKernels(const Problem& problem) {
  if (isEmpty(problem) || !hasCurrentContext()) return;
  Factory& factory = Factory::current();
  factory.kernel(*choosePlan(problem, factory.device()).variant);
  if (problem.quantize) factory.kernel(*quantise::plan(problem, factory.device()).variant);
}

void loadHelper(Family family) {
  if (!hasCurrentContext()) return;
  Factory& factory = Factory::current();
  factory.kernel(helperFor(family, factory.device(), {}));
}

void copyOnDevice(void* to, const void* from, size_t bytes, void* stream) {
  const StreamContext context(stream);
  check(driver().cuMemcpyDtoDAsync(reinterpret_cast<CUdeviceptr>(to),
                                   reinterpret_cast<CUdeviceptr>(from), bytes,
                                   static_cast<CUstream>(stream)),
        "copy a cache");
}

Device currentDevice() { return Factory::current().device(); }

}  // namespace fmha
