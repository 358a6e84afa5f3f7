// A row's result over some of its keys.
#pragma once

#include <cfloat>

#include "kernels/decode/output.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/math.cuh"

namespace fmha::decode {

// A partial row in shared memory: the sums of P x V, then the maximum and the sum of probabilities.
// The padding spreads each kernel's stores over the banks.
constexpr int kPartialPitch = kTile.vHeadSize + (isWide(kTile) && !kIsFp8 ? 8 : kRowStatistics);

// On its way to another block, a long row is packed: the cluster carries only 16 bytes a clock to
// each. A lane's values become FP16, in a unit that takes the largest of them to the top of its
// range. So each keeps 11 bits of its own, down to 2^-28 of that one.
constexpr bool kPacksMessages = isWide(kTile) && kTile.vHeadSize >= 256;
constexpr int kMessageValueBytes = kPacksMessages ? kTile.vHeadSize * 2 + 128 : kTile.vHeadSize * 4;
constexpr int kMessageBytes = kMessageValueBytes + kRowStatistics * 4;

// The maximum of no scores. Less this, a hidden score is -inf, where less -inf it would be NaN.
constexpr float kLowest = -FLT_MAX;

// Times 2^kExponent. The maximum is at least kLowest.
template <int kExponent = 0>
__device__ __forceinline__ float probOf(float score, float maximum) {
  return ptx::exp2(fmaf(score - maximum, ptx::kLog2e, kExponent));
}

// One row, spread over a warp. `columns` is how many of them a partial in memory has.
class Partial {
  static constexpr int kQuads = ceilDiv(kTile.vHeadSize, 128);

 public:
  // One lane's part, in local memory.
  struct Stored {
    float4 values[kQuads];
    float maximum, sum;
  };

  __device__ __forceinline__ void keep(Stored& stored) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) stored.values[quad] = values_[quad];
    stored.maximum = maximum_;
    stored.sum = sum_;
  }

  __device__ __forceinline__ Partial plus(const Stored& stored) const {
    Partial kept;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) kept.values_[quad] = stored.values[quad];
    kept.maximum_ = stored.maximum;
    kept.sum_ = stored.sum;
    Partial both;
    both.maximum_ = fmaxf(maximum_, kept.maximum_);
    both.add(kept);
    both.add(*this);
    return both;
  }

  // Of `term(n)` for each n below the count. `kBatch` terms are loaded at once.
  template <int kBatch = (kTile.vHeadSize <= 128 ? 8 : 4), typename Term>
  static __device__ __forceinline__ Partial merge(int count, Term term) {
    Partial row;
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      Partial terms[kBatch];
      float top = row.maximum_;
#pragma unroll
      for (int n = 0; n < kBatch; ++n) terms[n] = term(min(first + n, count - 1));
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

  // To another block of the cluster: kMessageBytes, counted on the barrier.
  __device__ __forceinline__ void send(uint32_t to, uint32_t barrier) const {
    const int lane = threadIdx.x % 32;
    if (lane == 0) ptx::send(to + kMessageValueBytes, float4{maximum_, sum_}, barrier);
    if constexpr (kPacksMessages) {
      float largest = 0;
#pragma unroll
      for (const float4& v : values_) {
        largest =
            fmaxf(fmaxf(largest, fmaxf(fabsf(v.x), fabsf(v.y))), fmaxf(fabsf(v.z), fabsf(v.w)));
      }
      const int exponent = max((__float_as_int(largest) >> 23) - 14, 1);  // with FP32's bias
      const float unit = __int_as_float(exponent << 23);
      const float inverse = __int_as_float((254 - exponent) << 23);
      const auto pack = [&](float low, float high) {
        return __uint_as_float(ptx::pack<DType::kF16>(low * inverse, high * inverse));
      };
#pragma unroll
      for (int quad = 0; quad < kQuads; quad += 2) {
        const float4 &a = values_[quad], &b = values_[quad + 1];
        ptx::send(to + quad * 256 + lane * 16,
                  float4{pack(a.x, a.y), pack(a.z, a.w), pack(b.x, b.y), pack(b.z, b.w)}, barrier);
      }
      ptx::send(to + kTile.vHeadSize * 2 + lane * 4, unit, barrier);
    } else {
      forQuads(kTile.vHeadSize,
               [&](int quad, int column) { ptx::send(to + column * 4, values_[quad], barrier); });
    }
  }

  // What send() has left here.
  static __device__ __forceinline__ Partial receive(const char* message) {
    if constexpr (!kPacksMessages) {
      return load(reinterpret_cast<const float*>(message), kTile.vHeadSize);
    } else {
      const int lane = threadIdx.x % 32;
      const float2 statistics = *reinterpret_cast<const float2*>(message + kMessageValueBytes);
      Partial row;
      row.maximum_ = statistics.x;
      row.sum_ = statistics.y;
      row.unit_ = reinterpret_cast<const float*>(message + kTile.vHeadSize * 2)[lane];
      const auto unpack = [](uint32_t first, uint32_t second) {
        return float4{ptx::unpack<DType::kF16>(first, 0), ptx::unpack<DType::kF16>(first, 1),
                      ptx::unpack<DType::kF16>(second, 0), ptx::unpack<DType::kF16>(second, 1)};
      };
#pragma unroll
      for (int quad = 0; quad < kQuads; quad += 2) {
        const uint4 words = reinterpret_cast<const uint4*>(message + quad * 256)[lane];
        row.values_[quad] = unpack(words.x, words.y);
        row.values_[quad + 1] = unpack(words.z, words.w);
      }
      return row;
    }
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
      total = fmaf(total, share, probOf(sink, top));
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
    const float share = probOf(term.maximum_, maximum_), factor = share * term.unit_;
    sum_ = fmaf(term.sum_, share, sum_);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float4& v = values_[quad];
      const float4& t = term.values_[quad];
      v = {fmaf(t.x, factor, v.x), fmaf(t.y, factor, v.y), fmaf(t.z, factor, v.z),
           fmaf(t.w, factor, v.w)};
    }
  }

  float4 values_[kQuads] = {};
  float maximum_ = kLowest, sum_ = 0;
  float unit_ = 1;  // of the values. Only a term of merge() has another
};

}  // namespace fmha::decode
