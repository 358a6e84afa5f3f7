// Merges partial results: those of a team through its shared memory, and then those of several
// teams through the workspace, by whichever finishes last. The order of the terms is fixed.
#pragma once

#include "kernels/decode/output.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/math.cuh"

namespace fmha::decode {

// A partial row in shared memory: the weighted sums of V, then the maximum and the sum of weights.
// The padding spreads each kernel's stores over the banks.
constexpr int kPartialPitch = kTile.vHeadSize + (isWide(kTile) && !kIsFp8 ? 8 : kRowStatistics);

// Times 2^kExponent.
template <int kExponent = 0>
__device__ __forceinline__ float weightOf(float score, float maximum) {
  return score == -ptx::kInfinity ? 0.f : ptx::exp2(fmaf(score - maximum, ptx::kLog2e, kExponent));
}

// One row, spread over a warp. `columns` is how many of them a partial in memory has.
class Partial {
 public:
  // `kBatch` terms are loaded at once.
  template <int kBatch = (kTile.vHeadSize <= 128 ? 8 : 4), typename Source>
  static __device__ __forceinline__ Partial merge(int count, int columns, Source source) {
    Partial row;
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      Partial terms[kBatch];
      float top = row.maximum_;
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        terms[n] = load(source(min(first + n, count - 1)), columns);
      }
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        if (first + n >= count) terms[n].maximum_ = -ptx::kInfinity;
        top = fmaxf(top, terms[n].maximum_);
      }
      Partial sum;
      sum.maximum_ = top;
      sum.add(row);
#pragma unroll
      for (int n = 0; n < kBatch; ++n) sum.add(terms[n]);
      row = sum;
    }
    return row;
  }

  // Lanes past the columns repeat the last ones, which spares a branch between the loads.
  static __device__ __forceinline__ Partial load(const float* from, int columns) {
    const float2 statistics = *reinterpret_cast<const float2*>(from + columns);
    Partial row;
    row.maximum_ = statistics.x;
    row.sum_ = statistics.y;
    forQuads(kQuads * 128, [&](int quad, int column) {
      row.values_[quad] = *reinterpret_cast<const float4*>(from + min(column, columns - 4));
    });
    return row;
  }

  // To another block of the cluster: kPartialPitch floats, counted on the barrier.
  __device__ __forceinline__ void send(uint32_t to, uint32_t barrier) const {
    if (threadIdx.x % 32 == 0) ptx::send(to + kTile.vHeadSize * 4, {maximum_, sum_}, barrier);
    forQuads(kTile.vHeadSize,
             [&](int quad, int column) { ptx::send(to + column * 4, values_[quad], barrier); });
  }

  __device__ __forceinline__ void store(float* to, int columns) const {
    if (threadIdx.x % 32 == 0) *reinterpret_cast<float2*>(to + columns) = {maximum_, sum_};
    forQuads(columns, [&](int quad, int column) {
      *reinterpret_cast<float4*>(to + column) = values_[quad];
    });
  }

  __device__ __forceinline__ void finish(const Params& params, const Role& role,
                                         const Segment& segment, int row, float outScale) const {
    const AttentionShape& shape = params.shape;
    const AttentionBuffers& buffers = params.buffers;
    const Query query = queryOf(params, role, segment, row);
    float top = maximum_, share = 1, total = sum_;
    if (buffers.sinks != nullptr) {
      const float sink = __ldg(buffers.sinks + query.head);
      top = fmaxf(top, sink);
      share = sum_ == 0 ? 0.f : ptx::exp2Subnormal((maximum_ - top) * ptx::kLog2e);
      total = fmaf(total, share, weightOf(sink, top));
    }
    const float factor = total == 0 ? 0.f : share * ptx::reciprocal(total) * outScale;
    const OutputRow out(params, segment, query);
    forQuads(min(shape.vHeadSize - role.firstColumn, kTile.vHeadSize), [&](int quad, int column) {
      const float4& v = values_[quad];
      out.store(role.firstColumn + column,
                {v.x * factor, v.y * factor, v.z * factor, v.w * factor});
    });
    if (buffers.lse != nullptr && role.firstColumn == 0 && threadIdx.x % 32 == 0) {
      const int64_t batch = buffers.qOffsets != nullptr ? 0 : segment.batch;
      buffers.lse[(batch * shape.heads + query.head) * shape.qLen + segment.sequence.qStart +
                  query.token] = top + __logf(total);
    }
  }

 private:
  static constexpr int kQuads = ceilDiv(kTile.vHeadSize, 128);

  template <typename Visit>
  static __device__ __forceinline__ void forQuads(int columns, Visit visit) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const int column = quad * 128 + static_cast<int>(threadIdx.x % 32) * 4;
      if (column < columns) visit(quad, column);
    }
  }

  // This row's maximum is at least the term's.
  __device__ __forceinline__ void add(const Partial& term) {
    const float weight = weightOf(term.maximum_, maximum_);
    sum_ = fmaf(term.sum_, weight, sum_);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float4& v = values_[quad];
      const float4& t = term.values_[quad];
      v = {fmaf(t.x, weight, v.x), fmaf(t.y, weight, v.y), fmaf(t.z, weight, v.z),
           fmaf(t.w, weight, v.w)};
    }
  }

  float4 values_[kQuads] = {};
  float maximum_ = -ptx::kInfinity, sum_ = 0;
};

// Ends a segment. Each rank takes every `ranks`th row; `kWarps` of its warps call the methods.
template <int kWarps>
class Merger {
 public:
  __device__ __forceinline__ Merger(const Params& params, const Role& role, const Segment& segment,
                                    int warp)
      : params_(params),
        role_(role),
        segment_(segment),
        warp_(warp),
        outScale_(outScaleOf(params)) {}

  // `partialOf(row)` gives the team's result for a row.
  template <typename PartialOf>
  __device__ __forceinline__ void deliver(PartialOf partialOf) const {
    forRows([&](int row) {
      const Partial partial = partialOf(row);
      if (segment_.teams == 1) return partial.finish(params_, role_, segment_, row, outScale_);
      partial.store(slotOf(role_.team, row), columns());
    });
  }

  // `sync` is a barrier of the calling warps, and `isLast` a word of shared memory.
  template <typename Sync>
  __device__ __forceinline__ void mergeTeams(uint32_t& isLast, Sync sync) const {
    if (segment_.teams == 1) return;
    const Schedule& schedule = params_.schedule;
    sync();
    if (warp_ == 0 && threadIdx.x % 32 == 0) {
      const int blocksPerTeam = schedule.lanes.value * schedule.ranks.value;
      uint32_t* counter =
          schedule.counters + (blockIdx.x - (role_.team - segment_.firstTeam) * blocksPerTeam);
      uint32_t earlier;  // the last to arrive wraps the counter back to zero
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(earlier)
                   : "l"(counter), "r"(segment_.teams - 1)
                   : "memory");
      isLast = earlier == segment_.teams - 1;
    }
    sync();
    if (!isLast) return;
    forRows([&](int row) {
      Partial::merge(segment_.teams, columns(), [&](int n) {
        return slotOf(segment_.firstTeam + n, row);
      }).finish(params_, role_, segment_, row, outScale_);
    });
  }

 private:
  template <typename Visit>
  __device__ __forceinline__ void forRows(Visit visit) const {
    const int ranks = params_.schedule.ranks.value;
#pragma unroll 1
    for (int row = warp_ * ranks + role_.rank; row < segment_.rows; row += kWarps * ranks) {
      visit(row);
    }
  }

  __device__ __forceinline__ int columns() const {
    return min(params_.shape.vHeadSize, kTile.vHeadSize);
  }

  // A team shares two sequences at most: one that it starts, and one that another team started.
  __device__ __forceinline__ float* slotOf(int team, int row) const {
    const int slot =
        (team * params_.schedule.lanes.value + role_.lane) * 2 + (team == segment_.firstTeam);
    return static_cast<float*>(params_.buffers.workspace) +
           (slot * kRows + row) * (columns() + kRowStatistics);
  }

  const Params& params_;
  const Role& role_;
  const Segment& segment_;
  const int warp_;
  const float outScale_;
};

}  // namespace fmha::decode
