#include "dispatch/gemm_runner.h"

#include "dispatch/launch.h"

namespace fmha::gemm {

struct Runner::State {
  Settings settings;
  PlanCache<Problem, Buffers> cache;
  Launch launch;
  Params params;
};

Runner::Runner() : state_(std::make_unique<State>()) {}

Runner::~Runner() = default;

void Runner::run(const Problem& problem, const Buffers& buffers, void* stream) {
  const StreamContext context(stream);
  State& state = *state_;
  Factory& factory = Factory::current();
  const auto plan = [&] {
    state.launch = Launch::of(choosePlan(problem, factory.device(), state.settings.preference),
                              factory, state.settings.early);
    if (state.settings.logs) logPlan(describe(problem), state.launch.plan);
  };
  state.cache.update(factory, problem, buffers, plan,
                     [&] { state.params = bind(state.launch.plan, problem, buffers); });
  state.launch.start(&state.params, stream);
}

void loadKernel(const Problem& problem) {
  if (!hasCurrentContext()) return;
  Factory& factory = Factory::current();
  factory.kernel(*choosePlan(problem, factory.device()).variant);
}

}  // namespace fmha::gemm
