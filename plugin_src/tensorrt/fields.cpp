#include "tensorrt/fields.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <string_view>

#include "base/error.h"

namespace fmha::trt {
namespace {

using Type = nv::PluginFieldType;

constexpr int32_t kMaxFields = 256;
constexpr int32_t kMaxText = 1024;

// Serialised data need not be aligned.
template <typename T>
T scalarOf(const nv::PluginField& field) {
  if (field.length != 1) {
    fail("attribute '", field.name, "' has ", field.length, " values: give exactly one");
  }
  T value;
  std::memcpy(&value, field.data, sizeof value);
  return value;
}

[[noreturn]] void failType(const nv::PluginField& field, const char* wanted) {
  fail("attribute '", field.name, "' has PluginFieldType ", static_cast<int32_t>(field.type),
       ": give ", wanted);
}

int64_t integerOf(const nv::PluginField& field, const char* wanted) {
  if (field.type == Type::kINT32) return scalarOf<int32_t>(field);
  if (field.type == Type::kINT64) return scalarOf<int64_t>(field);
  failType(field, wanted);
}

double realOf(const nv::PluginField& field) {
  if (field.type == Type::kFLOAT32) return scalarOf<float>(field);
  if (field.type == Type::kFLOAT64) return scalarOf<double>(field);
  return static_cast<double>(integerOf(field, "a float (FLOAT32)"));
}

nv::PluginField fieldOf(const char* name, const int32_t& value) {
  return {name, &value, Type::kINT32, 1};
}

nv::PluginField fieldOf(const char* name, const float& value) {
  return {name, &value, Type::kFLOAT32, 1};
}

nv::PluginField fieldOf(const char* name, const std::string& value) {
  return {name, value.c_str(), Type::kCHAR, static_cast<int32_t>(value.size() + 1)};
}

}  // namespace

FieldReader::FieldReader(const nv::PluginFieldCollection* fields, nv::TensorRTPhase phase)
    : phase_(phase) {
  const int32_t count = fields != nullptr ? fields->nbFields : 0;
  if (count < 0 || count > kMaxFields || (count > 0 && fields->fields == nullptr)) {
    fail("the field collection is damaged: it claims ", count, " fields");
  }
  for (int32_t index = 0; index < count; ++index) {
    const nv::PluginField& field = fields->fields[index];
    if (field.name == nullptr) fail("field ", index, " has no name");
    for (const nv::PluginField* earlier : unread_) {
      if (std::strcmp(earlier->name, field.name) == 0) {
        fail("attribute '", field.name, "' is given twice: give it once");
      }
    }
    unread_.push_back(&field);
  }
  (*this)("schema", schema_, kRequired);
  if (schema_ < kSchema || schema_ > kLatestSchema) {
    fail("the node has schema ", schema_, ", but this library reads schemas ", kSchema, " to ",
         kLatestSchema, ": upgrade trt-fmha-plugin, or rewrite the original model again");
  }
}

const nv::PluginField* FieldReader::take(const char* name, Presence presence) {
  const auto found = std::find_if(unread_.begin(), unread_.end(), [&](const auto* field) {
    return std::strcmp(field->name, name) == 0;
  });
  if (found == unread_.end()) {
    if (phase_ == nv::TensorRTPhase::kRUNTIME) {
      fail("the serialised attribute '", name, "' is missing: build the engine again");
    }
    if (presence == kRequired) fail("attribute '", name, "' is missing: it has no default");
    return nullptr;
  }
  const nv::PluginField* field = *found;
  unread_.erase(found);
  if (field->length < 0 || (field->length > 0 && field->data == nullptr)) {
    fail("attribute '", name, "' has no data: give it a value");
  }
  return field;
}

void FieldReader::operator()(const char* name, int32_t& value, Presence presence) {
  const nv::PluginField* field = take(name, presence);
  if (field == nullptr) return;
  const int64_t wide = integerOf(*field, "an integer (INT32)");
  if (wide != static_cast<int32_t>(wide)) {
    fail("attribute '", name, "' is ", wide, ": give a value that fits in 32 bits");
  }
  value = static_cast<int32_t>(wide);
}

void FieldReader::operator()(const char* name, float& value, Presence presence) {
  const nv::PluginField* field = take(name, presence);
  if (field == nullptr) return;
  const double wide = realOf(*field);
  if (!(std::abs(wide) <= std::numeric_limits<float>::max())) {
    fail("attribute '", name, "' is ", wide, ": give a finite FP32 value");
  }
  value = static_cast<float>(wide);
}

void FieldReader::operator()(const char* name, std::string& value, Presence presence) {
  const nv::PluginField* field = take(name, presence);
  if (field == nullptr) return;
  if (field->type != Type::kCHAR) failType(*field, "a string (CHAR)");
  if (field->length > kMaxText) {
    fail("attribute '", name, "' has ", field->length, " characters: the limit is ", kMaxText);
  }
  // The ONNX parser counts the terminator in the length; the Python bindings do not.
  std::string_view text(static_cast<const char*>(field->data), field->length);
  if (!text.empty() && text.back() == '\0') text.remove_suffix(1);
  if (std::any_of(text.begin(), text.end(), [](char c) { return c < ' ' || c > '~'; })) {
    fail("attribute '", name, "' is not one string of printable ASCII characters");
  }
  value = text;
}

bool FieldReader::has(const char* name) const {
  return std::any_of(unread_.begin(), unread_.end(),
                     [&](const auto* field) { return std::strcmp(field->name, name) == 0; });
}

void FieldReader::refuseLater(const char* name, int32_t schema) const {
  fail("attribute '", name, "' is not at its default, but the node has schema ", schema_,
       ": set schema to ", schema);
}

void FieldReader::finish() const {
  if (!unread_.empty()) {
    fail("attribute '", unread_.front()->name,
         "' is unknown: check its spelling, or upgrade trt-fmha-plugin");
  }
}

FieldList::FieldList() { (*this)("schema", kSchema); }

void FieldList::operator()(const char* name, Value value, Presence) {
  entries_.push_back({name, std::move(value), kSchema});
}

void FieldList::since(int32_t first, const char* name, Value value, const Value& byDefault) {
  if (value != byDefault) entries_.front().value = std::max(schema(), first);
  entries_.push_back({name, std::move(value), first});
}

const nv::PluginFieldCollection* FieldList::collect(int32_t schema) {
  fields_.clear();
  for (const Entry& entry : entries_) {
    if (entry.schema > schema) continue;
    fields_.push_back(
        std::visit([&](const auto& value) { return fieldOf(entry.name, value); }, entry.value));
  }
  collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
  return &collection_;
}

const nv::PluginFieldCollection* FieldList::values() { return collect(schema()); }

const nv::PluginFieldCollection* FieldList::declarations() {
  collect(kLatestSchema);
  for (nv::PluginField& field : fields_) field = {field.name, nullptr, field.type, 1};
  return &collection_;
}

std::string FieldList::describe() const {
  std::ostringstream text;
  text.precision(std::numeric_limits<float>::max_digits10);
  for (const auto& [name, value, since] : entries_) {
    if (since > schema()) continue;
    text << (text.tellp() > 0 ? " " : "") << name << '=';
    std::visit([&](const auto& held) { text << held; }, value);
  }
  return text.str();
}

}  // namespace fmha::trt
