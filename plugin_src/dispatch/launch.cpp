#include "dispatch/launch.h"

#include <cstdlib>

namespace fmha {

bool isSet(const char* variable, const char* value) {
  const char* text = std::getenv(variable);
  return text != nullptr && std::strcmp(text, value) == 0;
}

void launch(CUfunction kernel, const Plan& plan, bool early, void* argument, void* stream) {
  CUlaunchAttribute attributes[2] = {};
  CUlaunchConfig config{
      plan.blocks, 1, 1, plan.threads, 1, 1, plan.sharedBytes, static_cast<CUstream>(stream),
      attributes,  0};
  if (const unsigned cluster = plan.split.clusterSize(); cluster > 1) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[config.numAttrs++].value.clusterDim = {cluster, 1, 1};
  }
  if (early && plan.variant->sm >= 90) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
  }
  check(driver().cuLaunchKernelEx(&config, kernel, &argument, nullptr), "launch a kernel");
}

}  // namespace fmha
