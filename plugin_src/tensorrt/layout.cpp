#include "tensorrt/layout.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"

namespace fmha::trt {
namespace {

bool contains(std::string_view text, char letter) { return text.find(letter) != text.npos; }

// The letters of each axis, or nothing if the text is not a layout.
std::vector<std::string> splitAxes(const std::string& text) {
  std::vector<std::string> groups;
  std::string seen;
  for (size_t at = 0; at < text.size(); ++at) {
    std::string group(1, text[at]);
    if (text[at] == '(') {
      const size_t close = text.find(')', at);
      if (close == text.npos || close == at + 1) return {};
      group = text.substr(at + 1, close - at - 1);
      at = close;
    }
    for (const char letter : group) {
      if (!contains("bshpd", letter) || contains(seen, letter)) return {};
      seen += letter;
    }
    if (contains(group, 'b') && contains(group, 's')) return {};
    groups.push_back(group);
  }
  if (!contains(seen, 's') || seen.back() != 'd') return {};
  return groups;
}

}  // namespace

Layout::Layout(const char* attribute, const std::string& text, std::vector<Part> parts)
    : attribute_(attribute), text_(text), parts_(std::move(parts)) {
  const auto refuse = [&](const auto&... reason) { fail(attribute, " '", text, "' ", reason...); };
  for (std::string& letters : splitAxes(text)) axes_.push_back({std::move(letters)});
  if (axes_.empty()) {
    refuse(
        "is not a layout: use each of b, s, h, p and d at most once, with s present, d last, "
        "and b and s in separate axes, as in 'bshd' or 'bs(hd)'");
  }
  if (has('p') != (parts_.size() > 1)) {
    refuse(has('p') ? "has a p axis, but its tensor is not packed: remove it"
                    : "lacks the p axis of a packed input: use a layout such as 'bs(phd)'");
  }
  for (const Part& part : parts_) {
    if (!has('h') && part.heads != 1) refuse("lacks an h axis, but has ", part.heads, " heads");
    if (!concatenates() && (part.heads != parts_[0].heads || part.size != parts_[0].size)) {
      refuse("needs parts of equal head count and size: use a layout that ends in '(phd)'");
    }
  }
  for (Axis& axis : axes_) {
    for (const char letter : axis.letters) {
      axis.factor *= fixedSize(letter);
      if (letter == 'b' || letter == 's') axis.open = letter;
    }
  }
  if (concatenates()) {
    axes_.back().factor = 0;
    for (const Part& part : parts_) axes_.back().factor += part.heads * part.size;
  }
}

int64_t Layout::fixedSize(char letter) const {
  if (letter == 'p') return static_cast<int64_t>(parts_.size());
  return letter == 'h' ? parts_[0].heads : letter == 'd' ? parts_[0].size : 1;
}

Extent Layout::extentOf(const char* tensor, const Shape& shape) const {
  const auto refuse = [&](const auto&... reason) {
    fail("input '", tensor, "' has the shape ", shape, ", but with ", attribute_, " '", text_,
         "' and these head counts and sizes ", reason...);
  };
  if (shape.size() != axes_.size()) refuse("it needs ", axes_.size(), " axes");
  Extent extent{1, 1};
  for (size_t index = 0; index < axes_.size(); ++index) {
    const Axis& axis = axes_[index];
    const Dim& dim = shape[index];
    if (axis.open == 0) {
      if (!dim.mayEqual(axis.factor)) refuse("axis ", index, " must be ", axis.factor);
    } else if (dim.known() && dim.value() % axis.factor != 0) {
      refuse("axis ", index, " must be a multiple of ", axis.factor);
    } else {
      (axis.open == 'b' ? extent.batch : extent.tokens) = dim.floorDiv(axis.factor);
    }
  }
  return extent;
}

int32_t Layout::most(char letter, const Shape& largest) const {
  if (!has(letter)) return 1;
  for (size_t index = 0; index < std::min(axes_.size(), largest.size()); ++index) {
    if (axes_[index].open == letter && largest[index].known()) {
      return static_cast<int32_t>(
          std::min<int64_t>(largest[index].value() / axes_[index].factor, kMaxLength));
    }
  }
  return kMaxLength;
}

Shape Layout::shapeOf(const Extent& extent) const {
  if (!has('b') && !extent.batch.mayEqual(1)) {
    fail(attribute_, " '", text_, "' lacks a b axis, but the batch is ", extent.batch);
  }
  Shape shape;
  for (const Axis& axis : axes_) {
    const Dim open = axis.open == 'b' ? extent.batch : axis.open == 's' ? extent.tokens : 1;
    shape.push_back(open.times(axis.factor));
  }
  return shape;
}

Placement Layout::place(size_t part, const Extent& extent) const {
  Placement placement{};
  int64_t stride = 1;
  auto axis = axes_.rbegin();
  if (concatenates()) {
    for (size_t earlier = 0; earlier < part; ++earlier) {
      placement.offset += parts_[earlier].heads * parts_[earlier].size;
    }
    placement.strides.head = parts_[part].size;
    stride = (axis++)->factor;
  }
  for (; axis != axes_.rend(); ++axis) {
    std::for_each(axis->letters.rbegin(), axis->letters.rend(), [&](char letter) {
      if (letter == 'p') placement.offset = stride * static_cast<int64_t>(part);
      if (letter == 'h') placement.strides.head = stride;
      if (letter == 'b') placement.strides.batch = stride;
      if (letter == 's') placement.strides.token = stride;
      const Dim size = letter == 'b'   ? extent.batch
                       : letter == 's' ? extent.tokens
                                       : fixedSize(letter);
      stride *= std::max<int64_t>(size.value(), 1);
    });
  }
  return placement;
}

}  // namespace fmha::trt
