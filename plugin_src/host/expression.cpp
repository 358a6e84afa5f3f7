#include "host/expression.h"

#include <algorithm>

namespace fmha::host {
namespace {

using Operation = nv::DimensionOperation;

// Sizes are never negative, so -1 stands for an overflow or a division by zero.
int64_t apply(Operation operation, int64_t left, int64_t right) {
  int64_t result = 0;
  switch (operation) {
    case Operation::kSUM:
      return __builtin_add_overflow(left, right, &result) ? -1 : result;
    case Operation::kPROD:
      return __builtin_mul_overflow(left, right, &result) ? -1 : result;
    case Operation::kSUB:
      return __builtin_sub_overflow(left, right, &result) ? -1 : result;
    case Operation::kMAX:
      return std::max(left, right);
    case Operation::kMIN:
      return std::min(left, right);
    case Operation::kEQUAL:
      return left == right;
    case Operation::kLESS:
      return left < right;
    case Operation::kFLOOR_DIV:
      return right > 0 ? left / right - (left % right < 0) : -1;
    case Operation::kCEIL_DIV:
      return right > 0 ? left / right + (left % right > 0) : -1;
  }
  return -1;
}

const Expression& own(const nv::IDimensionExpr& expression) {
  return static_cast<const Expression&>(expression);
}

}  // namespace

Expression::Expression(int64_t constant) : constant_(true), value_(constant) { mImpl = this; }

Expression::Expression(int input, int axis) : input_(input), axis_(axis) { mImpl = this; }

Expression::Expression(Operation operation, const Expression& left, const Expression& right)
    : constant_(left.constant_ && right.constant_),
      operation_(operation),
      left_(&left),
      right_(&right) {
  mImpl = this;
  if (constant_) value_ = apply(operation, left.value_, right.value_);
}

int64_t Expression::evaluate(const nv::Dims* inputs) const {
  if (constant_) return value_;
  if (inputs == nullptr) return -1;
  if (left_ == nullptr) return inputs[input_].d[axis_];
  return apply(operation_, left_->evaluate(inputs), right_->evaluate(inputs));
}

nv::DimsExprs ExpressionBuilder::symbolic(int input, const nv::Dims& dims) {
  nv::DimsExprs shape{dims.nbDims, {}};
  for (int axis = 0; axis < dims.nbDims; ++axis) {
    shape.d[axis] =
        dims.d[axis] < 0 ? &expressions_.emplace_back(input, axis) : constant(dims.d[axis]);
  }
  return shape;
}

const nv::IDimensionExpr* ExpressionBuilder::constant(int64_t value) {
  return &expressions_.emplace_back(value);
}

const nv::IDimensionExpr* ExpressionBuilder::operation(Operation operation,
                                                       const nv::IDimensionExpr& left,
                                                       const nv::IDimensionExpr& right) {
  return &expressions_.emplace_back(operation, own(left), own(right));
}

nv::Dims evaluate(const nv::DimsExprs& shape, const nv::Dims* inputs) {
  nv::Dims dims{shape.nbDims, {}};
  for (int axis = 0; axis < shape.nbDims; ++axis)
    dims.d[axis] = own(*shape.d[axis]).evaluate(inputs);
  return dims;
}

}  // namespace fmha::host
