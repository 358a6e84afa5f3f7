// Shapes whose axes may be unknown, so that one piece of code checks and derives them both while an
// engine is built and while it runs.
#pragma once

#include <ostream>
#include <vector>

#include "tensorrt/api.h"

namespace fmha::trt {

// An axis's size: a number, an expression of TensorRT's, or simply unknown.
class Dim {
 public:
  Dim(int64_t value = -1) : value_(value) {}
  Dim(const nv::IDimensionExpr& expression, nv::IExprBuilder& builder);

  bool known() const { return value_ >= 0; }
  int64_t value() const { return value_; }
  const nv::IDimensionExpr* expression(nv::IExprBuilder& builder) const;

  // False only if both are known and differ.
  bool mayEqual(const Dim& other) const {
    return !known() || !other.known() || value_ == other.value_;
  }

  Dim times(int64_t factor) const;
  Dim floorDiv(int64_t divisor) const;
  Dim ceilDiv(int64_t divisor) const;

 private:
  Dim apply(nv::DimensionOperation operation, int64_t operand, int64_t result) const;

  int64_t value_;
  const nv::IDimensionExpr* expression_ = nullptr;
  nv::IExprBuilder* builder_ = nullptr;
};

using Shape = std::vector<Dim>;

Shape shapeOf(const nv::Dims& dims);
Shape shapeOf(const nv::DimsExprs& dims, nv::IExprBuilder& builder);

bool mayEqual(const Shape& left, const Shape& right);

// Throws Error if an axis exceeds kMaxLength, or if strides could overflow.
void checkSize(const Shape& shape);

// Throws Error unless the address suits copies of 16 bytes.
void checkAligned(const char* tensor, const void* address);

int bytesOf(nv::DataType type);
const char* nameOf(nv::DataType type);

std::ostream& operator<<(std::ostream& stream, const Dim& dim);
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

}  // namespace fmha::trt
