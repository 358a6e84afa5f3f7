#include "dispatch/problem.h"

#include <utility>

#include "base/error.h"

namespace fmha {

Problem withHeadsAsQueries(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  const int group = shape.heads / shape.kvHeads;
  const bool seesAllKeys =
      shape.windowLeft < 0 && shape.chunkSize == 0 && (shape.windowRight < 0 || shape.bottomRight);
  const bool headsDiffer = problem.bias || problem.alibi || problem.sinks || problem.packedMask ||
                           problem.lse || problem.isBlockScaled() || shape.outType == DType::kE2M1;
  if (shape.qLen != 1 || group == 1 || problem.offsets || !seesAllKeys || headsDiffer)
    return problem;
  Problem folded = problem;
  folded.shape.qLen = group;
  folded.shape.heads = shape.kvHeads;
  folded.shape.windowRight = -1;
  folded.shape.q = {shape.q.batch, group * shape.q.head, shape.q.head};
  folded.shape.out = {shape.out.batch, group * shape.out.head, shape.out.head};
  return folded;
}

Device typicalDevice(int sm) {
  constexpr int kKiB = 1024;
  constexpr int64_t kMiB = 1 << 20;
  if (sm < 75) fail("SM ", sm, " is too old: use a GPU of SM 75 (Turing) or later");
  if (sm < 80) return {sm, 40, 64 * kKiB, 64 * kKiB, 4 * kMiB};        // T4
  if (sm == 80) return {sm, 108, 163 * kKiB, 164 * kKiB, 40 * kMiB};   // A100
  if (sm == 87) return {sm, 16, 163 * kKiB, 164 * kKiB, 4 * kMiB};     // AGX Orin
  if (sm < 89) return {sm, 72, 99 * kKiB, 100 * kKiB, 6 * kMiB};       // A10
  if (sm == 89) return {sm, 58, 99 * kKiB, 100 * kKiB, 48 * kMiB};     // L4
  if (sm < 100) return {sm, 132, 227 * kKiB, 228 * kKiB, 50 * kMiB};   // H100
  if (sm < 120) return {sm, 148, 227 * kKiB, 228 * kKiB, 126 * kMiB};  // B200
  return {sm, 170, 99 * kKiB, 100 * kKiB, 96 * kMiB};                  // RTX 5090
}

const char* nameOf(DType type) {
  switch (type) {
    case DType::kF16:
      return "float16";
    case DType::kBF16:
      return "bfloat16";
    case DType::kInt8:
      return "int8";
    case DType::kE4M3:
      return "e4m3";
    case DType::kE2M1:
      return "e2m1";
    default:
      return "float32";
  }
}

std::string describe(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  std::string text = nameOf(problem.type);
  if (problem.kvType != problem.type) text += concat(" over ", nameOf(problem.kvType));
  if (shape.outType != problem.type) text += concat(" to ", nameOf(shape.outType));
  if (problem.quantize || problem.isBlockScaled()) {
    const BlockLayout& blocks = shape.blocks;
    text += concat(", blocks of ", 1 << blocks.qShift, "/", 1 << blocks.kShift, "/",
                   1 << blocks.vShift, problem.quantize ? " on the fly" : "");
  }
  text += concat(", batch ", shape.batch, ", ", shape.qLen, " queries, ", shape.kvLen, " keys, ",
                 shape.heads, "/", shape.kvHeads, " heads of size ", shape.headSize, "/",
                 shape.vHeadSize);
  const std::pair<bool, const char*> options[] = {
      {shape.windowRight == 0, "causal"},
      {shape.windowLeft >= 0 || shape.windowRight > 0, "window"},
      {shape.chunkSize > 0, "chunks"},
      {shape.softcap > 0, "soft cap"},
      {problem.kvLengths, "key lengths"},
      {problem.keyMask, "key mask"},
      {problem.packedMask, "packed mask"},
      {problem.bias, "bias"},
      {problem.alibi, "ALiBi"},
      {problem.sinks, "sinks"},
      {problem.offsets, "offsets"},
      {problem.paged, "pages"},
      {problem.treeMask, "tree mask"},
      {problem.latent, "V in K"},
      {problem.lse, "log-sum-exp"}};
  for (const auto& [present, name] : options) {
    if (present) text += concat(", ", name);
  }
  return text;
}

}  // namespace fmha
