#include "dispatch/runner.h"

#include <algorithm>

#include "base/error.h"
#include "dispatch/factory.h"
#include "dispatch/family.h"
#include "dispatch/kv_splits.h"
#include "dispatch/launch.h"
#include "dispatch/mixed.h"
#include "dispatch/quantise.h"
#include "dispatch/widening.h"
#include "kernels/gen/config.h"

namespace fmha {
namespace {

// Of a kernel whose blocks stride over its items.
constexpr int64_t kMostStridingBlocks = 1 << 20;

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

bool needsCombining(const Plan& plan) {
  return plan.variant->family == Family::kGen && plan.variant->tile.options & gen::kKvSplits;
}

Plan combinerOf(const Problem& problem, const Device& device) {
  const int64_t rows = problem.batchHeads() * problem.shape.qLen;
  Plan plan{&helperFor(Family::kCombine, device, {}),
            static_cast<unsigned>(ceilDiv<int64_t>(rows, kCombineWarps)), kCombineWarps * 32};
  plan.parts = ceilDiv(problem.shape.vHeadSize, kCombineColumns);
  return plan;
}

Plan widenerOf(const Problem& problem, const Device& device, const Preference& preference) {
  return widening::plan(helperFor(Family::kWiden, device, preference), problem);
}

}  // namespace

struct AttentionRunner::State {
  Settings settings;
  Factory* factory = nullptr;
  uint32_t* counter = nullptr;
  PlanCache<Problem, AttentionBuffers> cache;
  Launch quantiser;
  KernelArgument quantiserArgument;
  struct Attention {
    Problem problem;
    Launch launch;
    KernelArgument argument{};
  };
  std::vector<Attention> attentions;
  std::optional<Launch> combiner;
  CombineParams combinerArgument;
  std::optional<Launch> widener;
  WidenParams widenerArgument;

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
  const Settings& settings = state.settings;
  const auto plan = [&] {
    state.attentions.clear();
    state.combiner.reset();
    state.widener.reset();
    for (const Share& share : chooseShares(problem, device, settings.preference)) {
      const bool early = settings.early || problem.quantize;
      state.attentions.push_back({share.problem, Launch::of(share.plan, factory, early)});
      if (needsCombining(share.plan)) {
        state.combiner = Launch::of(combinerOf(problem, device), factory, settings.early);
      }
      if (share.plan.widens) {
        state.widener = Launch::of(widenerOf(share.problem, device, settings.preference), factory,
                                   settings.early);
      }
      if (settings.logs) logPlan(describe(problem), share.plan);
    }
    if (problem.quantize) {
      state.quantiser = Launch::of(quantise::plan(problem, device), factory, settings.early);
    }
  };
  state.cache.update(factory, problem, buffers, plan, [&] {
    const AttentionBuffers given =
        problem.quantize ? quantise::bind(state.quantiser.plan, problem, device, buffers,
                                          state.counter, state.quantiserArgument)
                         : buffers;
    for (auto& [share, launch, argument] : state.attentions) {
      const Family family = launch.plan.variant->family;
      const auto bind = family == Family::kGen    ? gen::bind
                        : family == Family::kBert ? bert::bind
                                                  : decode::bind;
      const bool widens = launch.plan.widens;
      AttentionBuffers read = widens ? widening::bind(share, given, state.widenerArgument) : given;
      Problem own = widens ? widening::widened(share) : share;
      if (family != Family::kDecode) own = withHeadsAsQueries(own);
      if (state.combiner) {
        state.combinerArgument = gen::divertOutput(launch.plan.parts, own.shape, read);
      }
      bind(launch.plan, own, device, read, state.counter, argument);
    }
  });
  if (problem.quantize) state.quantiser.start(&state.quantiserArgument, stream);
  if (state.widener) state.widener->start(&state.widenerArgument, stream);
  for (State::Attention& own : state.attentions) own.launch.start(&own.argument, stream);
  if (state.combiner) state.combiner->start(&state.combinerArgument, stream);
}

struct HelperRunner::State {
  Settings settings;
  Factory* factory = nullptr;
  Launch launch;

  template <typename Params>
  void run(Family family, int64_t blocks, unsigned threads, Params params, void* stream) {
    if (blocks == 0) return;
    const StreamContext context(stream);
    if (Factory& current = Factory::current(); factory != &current) {
      launch = Launch::of({&helperFor(family, current.device(), settings.preference)}, current,
                          settings.early);
      factory = &current;
    }
    launch.plan.blocks = static_cast<unsigned>(blocks);
    launch.plan.threads = threads;
    launch.start(&params, stream);
  }
};

HelperRunner::HelperRunner() : state_(std::make_unique<State>()) {}

HelperRunner::~HelperRunner() = default;

void HelperRunner::run(const PackMaskParams& params, void* stream) {
  const int64_t tiles =
      params.matrices * ceilDiv(params.rows, kMaskTile) * ceilDiv(params.keys, kMaskTile);
  state_->run(Family::kPackMask, std::min(tiles, kMostStridingBlocks), kPackMaskThreads, params,
              stream);
}

void HelperRunner::run(const AppendParams& params, void* stream) {
  state_->run(Family::kKvAppend, std::min(newTokensOf(params), kMostStridingBlocks), kAppendThreads,
              params, stream);
}

void HelperRunner::run(QkvAppendParams params, void* stream) {
  const AppendParams& append = params.append;
  while (1 << params.laneShift < std::max(append.k.chunks, append.v.chunks)) ++params.laneShift;
  const int blocksPerToken =
      ceilDiv((params.qHeads + 2 * append.heads) << params.laneShift, kAppendThreads);
  const int64_t blocks = newTokensOf(append) * blocksPerToken;
  if (blocks > INT32_MAX) fail("qkv has ", newTokensOf(append), " tokens: append fewer at a time");
  params.blocksPerToken = Divisor::of(blocksPerToken);
  params.tokens = Divisor::of(std::max(append.tokens, 1));
  state_->run(Family::kQkvAppend, blocks, kAppendThreads, params, stream);
}

void loadKernels(const Problem& problem) {
  if (isEmpty(problem) || !hasCurrentContext()) return;
  Factory& factory = Factory::current();
  for (const Share& share : chooseShares(problem, factory.device())) {
    factory.kernel(*share.plan.variant);
    if (needsCombining(share.plan)) factory.kernel(*combinerOf(problem, factory.device()).variant);
    if (share.plan.widens) factory.kernel(*widenerOf(share.problem, factory.device(), {}).variant);
  }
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
