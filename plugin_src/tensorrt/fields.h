// Plugin fields: a node's attributes on the way in, and its serialised form on the way out.
//
// An operator's attributes, in operator_tables.h, have a `visit(attributes, visitor)` function that
// calls `visitor(name, member, presence)` or, for an attribute of a later schema,
// `visitor.since(schema, name, member, default)`. Both classes here are visitors.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "tensorrt/api.h"

namespace fmha::trt {

// The version of both the attributes and the serialised fields, which are the same list.
constexpr int32_t kSchema = 1;
// A node has a later one only if an attribute that came with it is not at its default. All share
// one creator: of two versions of a name, deregisterLibrary leaves one dangling (10.16, 11.4).
constexpr int32_t kLatestSchema = 3;

enum Presence { kOptional, kRequired };

// Reads fields that nobody vouches for. Every method throws Error on a fault.
class FieldReader {
 public:
  // Refuses duplicates and an unknown schema. In the runtime phase no field is optional.
  FieldReader(const nv::PluginFieldCollection* fields, nv::TensorRTPhase phase);

  void operator()(const char* name, int32_t& value, Presence presence = kOptional);
  void operator()(const char* name, float& value, Presence presence = kOptional);
  void operator()(const char* name, std::string& value, Presence presence = kOptional);

  template <typename Value, typename Default>
  void since(int32_t schema, const char* name, Value& value, const Default& byDefault) {
    if (schema_ >= schema || has(name)) (*this)(name, value);
    if (schema_ < schema && value != byDefault) refuseLater(name, schema);
  }

  // Refuses any field that was not asked for.
  void finish() const;

 private:
  const nv::PluginField* take(const char* name, Presence presence);
  bool has(const char* name) const;
  [[noreturn]] void refuseLater(const char* name, int32_t schema) const;

  std::vector<const nv::PluginField*> unread_;
  nv::TensorRTPhase phase_;
  int32_t schema_ = 0;
};

// Owns a list of fields, starting with the schema.
class FieldList {
 public:
  using Value = std::variant<int32_t, float, std::string>;

  FieldList();

  void operator()(const char* name, Value value, Presence = kOptional);
  void since(int32_t schema, const char* name, Value value, const Value& byDefault);

  // Valid until this object changes. `declarations` has names and types, but no data.
  const nv::PluginFieldCollection* values();
  const nv::PluginFieldCollection* declarations();

  // "name=value name=value", exact enough to tell any two lists apart.
  std::string describe() const;

 private:
  struct Entry {
    const char* name;
    Value value;
    int32_t schema;
  };

  const nv::PluginFieldCollection* collect(int32_t schema);
  int32_t schema() const { return std::get<int32_t>(entries_.front().value); }

  std::vector<Entry> entries_;
  std::vector<nv::PluginField> fields_;
  nv::PluginFieldCollection collection_{};
};

}  // namespace fmha::trt
