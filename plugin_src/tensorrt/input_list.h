// The `inputs` attribute, which names the inputs that a node has. A role is an index into the
// operator's table.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/error.h"
#include "tensorrt/input_table.h"

namespace fmha::trt {

class InputList {
 public:
  InputList() = default;

  // Throws Error on a name that is unknown or repeated.
  template <size_t kRoles>
  InputList(std::string text, const InputRow (&table)[kRoles])
      : text_(std::move(text)), table_(table), positions_(kRoles, -1) {
    for (size_t begin = 0; begin <= text_.size();) {
      const std::string name = text_.substr(begin, text_.find(',', begin) - begin);
      begin += name.size() + 1;
      const auto found = std::find_if(table, table + kRoles,
                                      [&](const InputRow& row) { return name == row.name; });
      if (found == table + kRoles) {
        std::string known;
        for (const InputRow& row : table) known += concat(known.empty() ? "" : ", ", row.name);
        refuse("'", name, "' is none of ", known);
      }
      const int role = static_cast<int>(found - table);
      if (has(role)) refuse("list '", name, "' only once");
      positions_[role] = size();
      roles_.push_back(role);
    }
  }

  int size() const { return static_cast<int>(roles_.size()); }
  bool has(int role) const { return positions_[role] >= 0; }
  int operator[](int role) const { return positions_[role]; }
  int roleAt(size_t position) const { return roles_[position]; }
  const char* nameOf(int role) const { return table_[role].name; }

  // The type of each input that is present.
  std::vector<nv::DataType> typesIn(const Form& form,
                                    nv::DataType biasType = nv::DataType::kFLOAT) const {
    std::vector<nv::DataType> types;
    for (const int role : roles_) types.push_back(table_[role].typeIn(form, biasType));
    return types;
  }

  template <typename... Reason>
  [[noreturn]] void refuse(const Reason&... reason) const {
    fail("attribute 'inputs' is '", text_, "': ", reason...);
  }

 private:
  std::string text_;
  const InputRow* table_ = nullptr;
  std::vector<int> positions_, roles_;
};

}  // namespace fmha::trt
