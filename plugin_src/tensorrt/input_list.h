// The `inputs` attribute, which names the inputs that a node has. A role is an index into `names`.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "dispatch/error.h"

namespace fmha::trt {

class InputList {
 public:
  InputList() = default;

  // Throws Error on a name that is unknown or repeated.
  InputList(std::string text, std::vector<const char*> names)
      : text_(std::move(text)), names_(std::move(names)), positions_(names_.size(), -1) {
    for (size_t begin = 0; begin <= text_.size();) {
      const std::string name = text_.substr(begin, text_.find(',', begin) - begin);
      begin += name.size() + 1;
      const auto found = std::find(names_.begin(), names_.end(), name);
      if (found == names_.end()) {
        std::string known;
        for (const char* other : names_) known += concat(known.empty() ? "" : ", ", other);
        refuse("'", name, "' is none of ", known);
      }
      const int role = static_cast<int>(found - names_.begin());
      if (has(role)) refuse("list '", name, "' only once");
      positions_[role] = size();
      roles_.push_back(role);
    }
  }

  int size() const { return static_cast<int>(roles_.size()); }
  bool has(int role) const { return positions_[role] >= 0; }
  int operator[](int role) const { return positions_[role]; }
  int roleAt(size_t position) const { return roles_[position]; }
  const char* nameOf(int role) const { return names_[role]; }

  template <typename... Reason>
  [[noreturn]] void refuse(const Reason&... reason) const {
    fail("attribute 'inputs' is '", text_, "': ", reason...);
  }

 private:
  std::string text_;
  std::vector<const char*> names_;
  std::vector<int> positions_, roles_;
};

}  // namespace fmha::trt
