#include "dispatch/launch.h"

#include <cstdio>
#include <cstdlib>

namespace fmha {
namespace {

bool isSet(const char* variable, const char* value) {
  const char* text = std::getenv(variable);
  return text != nullptr && std::strcmp(text, value) == 0;
}

}  // namespace

Settings::Settings()
    : preference(Preference::fromEnvironment()),
      logs(isSet("TRT_FMHA_LOG", "debug")),
      early(!isSet("TRT_FMHA_PDL", "0")) {}

void logPlan(const std::string& problem, const Plan& plan) {
  std::fprintf(stderr, "[trt-fmha] %s: %s\n", problem.c_str(), describe(plan).c_str());
}

Launch Launch::of(Plan plan, Factory& factory, bool early) {
  constexpr int kFirstToCaptureEarlyLaunches = 12030;
  plan.early =
      early && plan.variant->sm >= 90 && factory.device().cuda >= kFirstToCaptureEarlyLaunches;
  return {plan, factory.kernel(*plan.variant)};
}

void Launch::start(void* argument, void* stream) const {
  CUlaunchAttribute attributes[2] = {};
  CUlaunchConfig config{plan.blocks,
                        plan.parts,
                        1,
                        plan.threads,
                        1,
                        1,
                        plan.sharedBytes,
                        static_cast<CUstream>(stream),
                        attributes,
                        0};
  if (const unsigned cluster = plan.split.clusterSize(); cluster > 1) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[config.numAttrs++].value.clusterDim = {cluster, 1, 1};
  }
  if (plan.early) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
  }
  check(driver().cuLaunchKernelEx(&config, kernel, &argument, nullptr), "launch a kernel");
}

}  // namespace fmha
