#include "tensorrt/tensor.h"

#include <algorithm>

#include "base/error.h"
#include "kernels/common/params.h"

namespace fmha::trt {
namespace {

constexpr double kMaxElements = 0x1p56;

int32_t checkedRank(int32_t rank) {
  if (rank < 0 || rank > nv::Dims::MAX_DIMS) fail("a tensor has the invalid rank ", rank);
  return rank;
}

}  // namespace

Dim::Dim(const nv::IDimensionExpr& expression, nv::IExprBuilder& builder)
    : value_(expression.isConstant() ? expression.getConstantValue() : -1),
      expression_(&expression),
      builder_(&builder) {}

const nv::IDimensionExpr* Dim::expression(nv::IExprBuilder& builder) const {
  return expression_ != nullptr ? expression_ : builder.constant(value_);
}

Dim Dim::apply(nv::DimensionOperation operation, int64_t operand, int64_t result) const {
  if (known()) return result;
  if (expression_ == nullptr || operand == 1) return *this;
  const nv::IDimensionExpr* constant = builder_->constant(operand);
  const nv::IDimensionExpr* derived =
      constant != nullptr ? builder_->operation(operation, *expression_, *constant) : nullptr;
  if (derived == nullptr) fail("TensorRT could not express an output's shape");
  return {*derived, *builder_};
}

Dim Dim::times(int64_t factor) const {
  return apply(nv::DimensionOperation::kPROD, factor, value_ * factor);
}

Dim Dim::floorDiv(int64_t divisor) const {
  return apply(nv::DimensionOperation::kFLOOR_DIV, divisor, value_ / divisor);
}

Dim Dim::ceilDiv(int64_t divisor) const {
  return apply(nv::DimensionOperation::kCEIL_DIV, divisor, (value_ + divisor - 1) / divisor);
}

Shape shapeOf(const nv::Dims& dims) { return Shape(dims.d, dims.d + checkedRank(dims.nbDims)); }

Shape shapeOf(const nv::DimsExprs& dims, nv::IExprBuilder& builder) {
  Shape shape;
  for (int32_t axis = 0; axis < checkedRank(dims.nbDims); ++axis) {
    shape.emplace_back(*dims.d[axis], builder);
  }
  return shape;
}

bool mayEqual(const Shape& left, const Shape& right) {
  return std::equal(left.begin(), left.end(), right.begin(), right.end(),
                    [](const Dim& a, const Dim& b) { return a.mayEqual(b); });
}

void checkSize(const Shape& shape) {
  double elements = 1;
  for (const Dim& dim : shape) {
    if (dim.value() > kMaxLength) {
      fail("a tensor of shape ", shape, " is too large: the limit of an axis is ", kMaxLength);
    }
    elements *= static_cast<double>(std::max<int64_t>(dim.value(), 1));
  }
  if (elements > kMaxElements) {
    fail("a tensor of shape ", shape, " is too large: the limit is 2^56 elements");
  }
}

void checkAligned(const char* tensor, const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0) {
    fail("'", tensor, "' is at ", address, ": align it to 16 bytes");
  }
}

int bytesOf(nv::DataType type) {
  if (type == nv::DataType::kINT8 || type == nv::DataType::kFP8) return 1;
  return type == nv::DataType::kHALF || type == nv::DataType::kBF16 ? 2 : 4;
}

const char* nameOf(nv::DataType type) {
  static constexpr const char* kNames[] = {"FP32", "FP16", "INT8",  "INT32", "BOOL", "UINT8",
                                           "FP8",  "BF16", "INT64", "INT4",  "FP4",  "E8M0"};
  const auto index = static_cast<size_t>(type);
  return index < std::size(kNames) ? kNames[index] : "of an unknown type";
}

std::ostream& operator<<(std::ostream& stream, const Dim& dim) {
  return dim.known() ? stream << dim.value() : stream << '?';
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) stream << (axis ? ", " : "") << shape[axis];
  return stream << ']';
}

}  // namespace fmha::trt
