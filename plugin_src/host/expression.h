// Symbolic shapes, as TensorRT's builder gives them to getOutputShapes.
#pragma once

#include <deque>

#include "tensorrt/api.h"

namespace fmha::host {

// A constant, an input's axis, or an operation on two expressions.
class Expression final : public nv::IDimensionExpr, private nv::apiv::VDimensionExpr {
 public:
  explicit Expression(int64_t constant);
  Expression(int input, int axis);
  Expression(nv::DimensionOperation operation, const Expression& left, const Expression& right);
  Expression(const Expression&) = delete;

  bool isConstant() const override { return constant_; }
  int64_t getConstantValue() const override { return value_; }
  bool isSizeTensor() const override { return false; }

  int64_t evaluate(const nv::Dims* inputs) const;

 private:
  bool constant_ = false;
  int64_t value_ = INT64_MIN;
  int input_ = 0, axis_ = 0;
  nv::DimensionOperation operation_{};
  const Expression *left_ = nullptr, *right_ = nullptr;
};

// Owns the expressions that it makes.
class ExpressionBuilder final : public nv::IExprBuilder, private nv::apiv::VExprBuilder {
 public:
  ExpressionBuilder() { mImpl = this; }
  ExpressionBuilder(const ExpressionBuilder&) = delete;

  // The shape of input number `input`, where -1 is a dynamic axis.
  nv::DimsExprs symbolic(int input, const nv::Dims& dims);

  const nv::IDimensionExpr* constant(int64_t value) override;
  const nv::IDimensionExpr* operation(nv::DimensionOperation operation,
                                      const nv::IDimensionExpr& left,
                                      const nv::IDimensionExpr& right) override;
  // Shapes that depend on data are not supported.
  const nv::IDimensionExpr* declareSizeTensor(int32_t, const nv::IDimensionExpr&,
                                              const nv::IDimensionExpr&) override {
    return nullptr;
  }

 private:
  std::deque<Expression> expressions_;
};

// With null `inputs`, every axis that is not constant becomes -1.
nv::Dims evaluate(const nv::DimsExprs& shape, const nv::Dims* inputs);

}  // namespace fmha::host
