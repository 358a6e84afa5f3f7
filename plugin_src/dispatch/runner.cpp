#include "dispatch/runner.h"

#include <algorithm>
#include <cstdio>
#include <optional>

#include "dispatch/error.h"
#include "dispatch/factory.h"
#include "dispatch/family.h"
#include "dispatch/launch.h"

namespace fmha {
namespace {

// Of a family that has one kernel, whose blocks stride over the items.
template <typename Params>
void launchOnly(Family family, int64_t items, unsigned threads, Params params, void* stream) {
  if (items == 0) return;
  Factory& factory = Factory::current();
  for (const Variant* variant : imagesFor(factory.device())) {
    if (variant->family != family) continue;
    const auto blocks = static_cast<unsigned>(std::min<int64_t>(items, 1 << 20));
    return launch(factory.kernel(*variant), {variant, blocks, threads}, isSet("TRT_FMHA_PDL", "1"),
                  &params, stream);
  }
  fail("no ", nameOf(family), " kernel runs on SM ", factory.device().sm,
       ": rebuild with this SM in TRT_FMHA_ARCHS");
}

}  // namespace

struct AttentionRunner::State {
  Preference preference = Preference::fromEnvironment();
  bool logs = isSet("TRT_FMHA_LOG", "debug");
  bool early = isSet("TRT_FMHA_PDL", "1");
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
    const Family family = state.plan.variant->family;
    const auto bind = family == Family::kGen    ? gen::bind
                      : family == Family::kBert ? bert::bind
                                                : decode::bind;
    bind(state.plan, problem, device, buffers, state.counter, state.argument);
    keepBytes(state.bound, buffers);
  }
  launch(state.kernel, state.plan, state.early, state.argument.bytes, stream);
}

void runPackMask(const PackMaskParams& params, void* stream) {
  const int64_t tiles =
      params.matrices * ceilDiv(params.rows, kMaskTile) * ceilDiv(params.keys, kMaskTile);
  launchOnly(Family::kPackMask, tiles, kPackMaskThreads, params, stream);
}

void runKvAppend(const AppendParams& params, void* stream) {
  const int64_t sequences = params.qOffsets != nullptr ? std::min(params.batch, 1) : params.batch;
  launchOnly(Family::kKvAppend, sequences * params.tokens, kAppendThreads, params, stream);
}

void copyOnDevice(void* to, const void* from, size_t bytes, void* stream) {
  check(driver().cuMemcpyDtoDAsync(reinterpret_cast<CUdeviceptr>(to),
                                   reinterpret_cast<CUdeviceptr>(from), bytes,
                                   static_cast<CUstream>(stream)),
        "copy a cache");
}

Device currentDevice() { return Factory::current().device(); }

}  // namespace fmha
