#include "dispatch/gemm_runner.h"

#include <cstdio>

#include "dispatch/factory.h"
#include "dispatch/launch.h"

namespace fmha::gemm {

struct Runner::State {
  Preference preference = Preference::fromEnvironment();
  bool logs = isSet("TRT_FMHA_LOG", "debug");
  bool early = isSet("TRT_FMHA_PDL", "1");
  const Factory* factory = nullptr;
  std::optional<Problem> planned;
  std::optional<Buffers> bound;
  Plan plan;
  CUfunction kernel = nullptr;
  Params params;
};

Runner::Runner() : state_(std::make_unique<State>()) {}

Runner::~Runner() = default;

void Runner::run(const Problem& problem, const Buffers& buffers, void* stream) {
  State& state = *state_;
  Factory& factory = Factory::current();
  if (&factory != state.factory || !sameBytes(state.planned, problem)) {
    state.planned.reset();
    state.bound.reset();
    state.plan = choosePlan(problem, factory.device(), state.preference);
    state.kernel = factory.kernel(*state.plan.variant);
    state.factory = &factory;
    keepBytes(state.planned, problem);
    if (state.logs) {
      std::fprintf(stderr, "[trt-fmha] %s: %s\n", describe(problem).c_str(),
                   fmha::describe(state.plan).c_str());
    }
  }
  if (!sameBytes(state.bound, buffers)) {
    state.bound.reset();
    state.params = bind(state.plan, problem, buffers);
    keepBytes(state.bound, buffers);
  }
  launch(state.kernel, state.plan, state.early, &state.params, stream);
}

}  // namespace fmha::gemm
