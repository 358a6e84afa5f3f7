#include "tensorrt/type_forms.h"

#include <algorithm>

namespace fmha::trt {
namespace {

// What the input at `position` can be, in the forms that start with the first `known` of `given`.
Types typesLeft(const std::vector<Types>& forms, const Types& given, size_t known,
                size_t position) {
  Types types;
  for (const Types& form : forms) {
    if (std::equal(given.begin(), given.begin() + known, form.begin()) &&
        std::count(types.begin(), types.end(), form[position]) == 0) {
      types.push_back(form[position]);
    }
  }
  return types;
}

}  // namespace

void checkTypeForms(const InputList& inputs, const std::vector<Types>& forms, const Types& given,
                    const char* purpose) {
  size_t wrong = 0;
  for (const Types& form : forms) {
    const auto end = std::mismatch(given.begin(), given.end(), form.begin()).first;
    wrong = std::max<size_t>(wrong, end - given.begin());
  }
  if (wrong == given.size()) return;
  const auto state = [&](size_t position) {
    return concat("'", inputs.nameOf(inputs.roleAt(position)), "' is ", nameOf(given[position]));
  };
  const Types accepted = typesLeft(forms, given, wrong, wrong);
  std::string remedy, cause;
  for (size_t n = 0; n < accepted.size(); ++n) {
    remedy += concat(n == 0 ? "" : n + 1 < accepted.size() ? ", " : " or ", nameOf(accepted[n]));
  }
  for (size_t n = 0; n < wrong; ++n) {
    if (typesLeft(forms, given, n + 1, wrong).size() < typesLeft(forms, given, n, wrong).size()) {
      cause += concat(cause.empty() ? ", as " : " and ", state(n));
    }
  }
  fail("input ", state(wrong), ": cast it to ", remedy, cause.empty() ? purpose : cause);
}

}  // namespace fmha::trt
