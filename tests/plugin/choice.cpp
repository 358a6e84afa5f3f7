// Lets test_kernel_choice.py ask the dispatcher about any variant table on any device.
#include <deque>

#include "base/error.h"
#include "dispatch/family.h"
#include "dispatch/tensor_map.h"

namespace {

std::vector<fmha::Variant> table;
std::deque<std::string> names;

// The fields of Question in test_kernel_choice.py.
struct Question {
  int64_t sm, sharedBytes, forcedSm, cuda, type, batch, heads, queries, keys, size, vSize;
  int64_t causal, keyMask, packedMask, offsets, bias, lse, fixedStep;
};

fmha::Problem problemOf(const Question& question) {
  fmha::Problem problem;
  fmha::AttentionShape& shape = problem.shape;
  problem.type = problem.kvType = shape.outType = static_cast<fmha::DType>(question.type);
  shape.batch = question.batch;
  shape.heads = shape.kvHeads = question.heads;
  shape.qLen = question.queries;
  shape.kvLen = question.keys;
  shape.headSize = question.size;
  shape.vHeadSize = question.vSize;
  shape.k.batch = question.keys * question.heads * question.size;
  shape.windowRight = question.causal ? 0 : -1;
  shape.probScale = question.fixedStep ? 1.f / 127 : 0.f;
  problem.keyMask = question.keyMask;
  problem.packedMask = question.packedMask;
  problem.offsets = question.offsets;
  problem.bias = question.bias;
  problem.lse = question.lse;
  return problem;
}

}  // namespace

const std::vector<fmha::Variant>& fmha::variants() { return table; }

// Planning encodes no tensor map, and the real function needs the CUDA driver's header.
void fmha::encodeMap(TensorMap&, const void*, int, std::initializer_list<MapAxis>) {}

extern "C" void clearImages() { table.clear(); }

extern "C" void addImage(const char* name, int isGen, int sm, int ptx, int type, int headSize,
                         int vHeadSize, int rows, int keys, int warps, int stages, int scored,
                         int options, int leastCuda) {
  constexpr int kRegisters = 128;
  const fmha::Tile tile{static_cast<fmha::DType>(type),
                        headSize,
                        vHeadSize,
                        rows,
                        keys,
                        warps,
                        stages,
                        scored != 0,
                        options,
                        static_cast<fmha::DType>(type)};
  table.push_back({names.emplace_back(name).c_str(),
                   isGen ? fmha::Family::kGen : fmha::Family::kBert, sm, ptx != 0, tile, kRegisters,
                   nullptr, fmha::LeastDriver{leastCuda}});
}

// The chosen image's index and its plan, or "!" and the refusal.
extern "C" const char* choose(const Question* question, const char* family, const char* kernel) {
  static std::string answer;
  try {
    fmha::Device device = fmha::typicalDevice(question->sm);
    if (question->sharedBytes != 0) device.sharedPerBlock = question->sharedBytes;
    device.cuda = question->cuda;
    const fmha::Preference preference{family, kernel, static_cast<int>(question->forcedSm)};
    const fmha::Plan plan = fmha::choosePlan(problemOf(*question), device, preference);
    answer = fmha::concat(plan.variant - table.data(), " ", plan.blocks, " ", plan.sharedBytes, " ",
                          plan.microseconds);
  } catch (const fmha::Error& error) {
    answer = fmha::concat("!", error.what());
  }
  return answer.c_str();
}
