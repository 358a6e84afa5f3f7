// The dispatcher with constants that can change, for model.py. That puts the plugin's sources
// before this file, a dispatch/fitted.h of variables in place of the real one, and the table of
// variants after it.
#include <tuple>
#include <variant>

#include "dispatch/decode_cost.h"
#include "dispatch/family.h"
#include "tensorrt/query.cpp"

namespace fmha::trt {
namespace {

std::vector<std::variant<Problem, gemm::Problem>> problems;

// The dispatcher gives each decode kernel at its cheapest split. This has all that it compared.
std::vector<Plan> allPlans(const Problem& problem, const Device& device) {
  std::vector<Plan> plans;
  for (const Plan& plan : candidatePlans(problem, device)) {
    if (plan.variant->family != Family::kDecode) {
      plans.push_back(plan);
      continue;
    }
    for (const Split& split : decode::Work(*plan.variant, problem, device).likelySplits()) {
      if (const auto own = decode::plan(*plan.variant, problem, device, split)) {
        plans.push_back(*own);
      }
    }
  }
  return plans;
}

std::vector<Plan> allPlans(const gemm::Problem& problem, const Device& device) {
  return gemm::candidatePlans(problem, device);
}

// In an order that does not depend on the constants.
std::vector<Plan> plansOf(size_t index, int sm) {
  const auto ofProblem = [&](const auto& problem) { return allPlans(problem, typicalDevice(sm)); };
  std::vector<Plan> plans = std::visit(ofProblem, problems.at(index));
  std::stable_sort(plans.begin(), plans.end(), [](const Plan& a, const Plan& b) {
    const auto key = [](const Plan& plan) {
      return std::tuple(plan.variant, plan.split.clusterSize(), !plan.split.multicast);
    };
    return key(a) < key(b);
  });
  return plans;
}

}  // namespace

// Adds a problem, and answers with its index and its plans. A GEMM has no `types`.
extern "C" int32_t modelAdd(const char** answer, const nv::PluginFieldCollection* fields,
                            const nv::DataType* types, const nv::Dims* dims, int32_t sm) {
  return ask(answer, [&] {
    if (types == nullptr) {
      const auto node = nodeOf<GemmNode>(fields);
      problems.emplace_back(node.problemOf(checkedShapes(node, dims)));
    } else {
      const AttentionNode node = nodeOf(fields);
      problems.emplace_back(
          node.launchOf(checkedTypes(node, types), checkedShapes(node, dims)).problem);
    }
    const size_t index = problems.size() - 1;
    return concat("[", index, ",", jsonOf(plansOf(index, sm)), "]");
  });
}

// One for each of the plans that modelAdd() listed.
extern "C" void modelEstimate(int32_t index, int32_t sm, double* microseconds) {
  for (const Plan& plan : plansOf(index, sm)) *microseconds++ = plan.microseconds;
}

}  // namespace fmha::trt
