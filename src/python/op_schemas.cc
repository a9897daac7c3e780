#include "python/op_schemas.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "ops/op_table.h"

namespace graphopt {
namespace {

namespace nb = nanobind;

// Dtypes and PyTorch's other constants become their names.
nb::object ToPython(const Arg& fallback) {
  if (fallback.is<bool>()) return nb::cast(fallback.get<bool>());
  if (fallback.is<Size>()) return nb::cast(fallback.get<Size>().constant());
  if (fallback.is<Float>()) return nb::cast(fallback.get<Float>().value);
  if (fallback.is<std::string>()) return nb::cast(fallback.get<std::string>());
  if (fallback.is<DType>()) return nb::cast(Name(fallback.get<DType>()));
  if (fallback.is<Named>()) return nb::cast(fallback.get<Named>().name);
  if (!fallback.is_sequence()) return nb::none();
  nb::list items;
  for (const Arg& item : fallback.items()) items.append(ToPython(item));
  return items;
}

nb::dict ToPython(const Parameter& parameter) {
  nb::dict fields;
  fields["name"] = parameter.name;
  fields["is_list"] = parameter.is_list;
  fields["is_optional"] = parameter.is_optional;
  fields["is_keyword_only"] = parameter.is_keyword_only;
  fields["is_aliased"] = parameter.is_aliased;
  fields["is_written"] = parameter.is_written;
  if (parameter.fallback) fields["default"] = ToPython(*parameter.fallback);
  return fields;
}

}  // namespace

nb::dict OpSchemas() {
  nb::dict schemas;
  for (const Op& op : OpTable::BuiltIn().all()) {
    nb::list parameters;
    for (const Parameter& parameter : op.schema.parameters) parameters.append(ToPython(parameter));
    nb::list spellings;
    for (const Spelling& spelling : op.spellings) spellings.append(spelling.target);
    const Op& computed = op.functional != nullptr ? *op.functional : op;
    const bool is_defined = static_cast<bool>(computed.definition());
    nb::dict entry;
    entry["parameters"] = parameters;
    entry["spellings"] = spellings;
    entry["returns_tuple"] = op.schema.returns_tuple;
    entry["has_type_rule"] = op.type_rule || is_defined;
    entry["has_kernel"] = computed.kernel || is_defined;
    entry["has_derivative"] = !computed.derivatives.empty() || is_defined;
    entry["has_own_derivative"] =
        !op.derivatives.empty() && !op.expansion() && !(op.training_form && op.effects_rule);
    schemas[op.schema.target.c_str()] = entry;
  }
  return schemas;
}

}  // namespace graphopt
