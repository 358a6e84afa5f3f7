// Layout strings such as "bs(hd)", which spell the axes of a tensor (see docs/operators.md).
#pragma once

#include <string>
#include <vector>

#include "kernels/common/params.h"
#include "tensorrt/tensor.h"

namespace fmha::trt {

// Q, K, V or the output.
struct Part {
  int64_t heads, size;
};

// The sizes that attributes leave open.
struct Extent {
  Dim batch, tokens;
};

// Where a part lies in its tensor, in elements.
struct Placement {
  int64_t offset;
  Strides strides;
};

class Layout {
 public:
  Layout() = default;

  // `attribute` names the string in errors. A packed tensor has several parts.
  Layout(const char* attribute, const std::string& text, std::vector<Part> parts);

  bool has(char letter) const { return text_.find(letter) != std::string::npos; }

  // Throws Error if a tensor of this shape cannot have the layout.
  Extent extentOf(const char* tensor, const Shape& shape) const;
  // The bound of `b` or `s`, at most kMaxLength.
  int32_t most(char letter, const Shape& largest) const;
  Shape shapeOf(const Extent& extent) const;
  Placement place(size_t part, const Extent& extent) const;

 private:
  // A tensor axis: the product of its fixed letters, times `b` or `s` if it has one.
  struct Axis {
    std::string letters;
    int64_t factor = 1;
    char open = 0;
  };

  bool concatenates() const { return axes_.back().letters == "phd"; }
  int64_t fixedSize(char letter) const;

  const char* attribute_ = "";
  std::string text_;
  std::vector<Part> parts_;
  std::vector<Axis> axes_;
};

}  // namespace fmha::trt
