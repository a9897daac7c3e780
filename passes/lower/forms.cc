#include "passes/lower/forms.h"

#include <absl/strings/str_split.h>

namespace graphopt {
namespace {

Arg RunInFloat32(Builder& builder, const Invocation& call, const Form& form) {
  Args args(call.args().begin(), call.args().end());
  for (Arg& arg : args) {
    arg.ReplaceRefs([&](Ref ref) -> Arg {
      const Type& type = builder.type(ref);
      if (!type.is_tensor() || !IsFloat(type.dtype)) return ref;
      return builder.Cast(ref, std::max(type.dtype, DType::kFloat32));
    });
  }
  const FormCall wide({call.op(), args, builder, call.mode()}, builder, call);
  Arg results = form(wide);
  size_t index = 0;
  results.ForEachLeaf([&](Arg& leaf) {
    if (leaf.is<Ref>()) leaf = builder.Cast(leaf, wide.result(index).dtype);
    ++index;
  });
  return results;
}

}  // namespace

Arg FormCall::device() const {
  const auto is_tensor = [&](const Arg& arg) {
    return arg.is<Ref>() && builder_.type(arg.get<Ref>()).is_tensor();
  };
  const bool has_device =
      op().schema.Find("device") >= 0 || std::ranges::none_of(args(), is_tensor);
  return Named{Named::Kind::kDevice, has_device ? result().device : input().device};
}

Term FormCall::Number(const Arg& value, DType dtype) const {
  return Emit("scalar_tensor", {value, dtype, Arg(), device()});
}

Term FormCall::Range(const Size& length) const {
  return Emit("arange.start_step", {0, length, 1, DType::kInt64, Arg(), device()});
}

const FormTable& FormTable::BuiltIn() {
  static const auto* const kTable = [] {
    auto* table = new FormTable;
    for (const auto add :
         {AddMovementForms, AddPointwiseForms, AddLayerForms, AddAttentionForms, AddSimplerForms})
      add(*table);
    return table;
  }();
  return *kTable;
}

absl::Span<const Expansion> FormTable::Of(const Op& op) const {
  const auto found = forms_.find(op.name);
  return found == forms_.end() ? absl::Span<const Expansion>() : found->second;
}

void FormTable::AddExpansion(std::string_view names, const Expansion& expansion) {
  for (const auto name : absl::StrSplit(std::string(names), ' '))
    forms_[std::string(name)].push_back(expansion);
}

void FormTable::Add(std::string_view names, const Form& form) {
  AddExpansion(names, [form](Builder& builder, const Invocation& call) {
    return form({call, builder, call});
  });
}

void FormTable::AddFormula(std::string_view names, const Form& form) {
  AddExpansion(names, [form](Builder& builder, const Invocation& call) {
    return RunInFloat32(builder, call, form);
  });
}

Arg ReducedAxes(const FormCall& call) {
  if (call.has("dim") && !call["dim"].is_sequence()) return Arg::List({call["dim"]});
  if (call.has("dim") && !call["dim"].items().empty()) return call["dim"];
  return Arg::List(std::views::iota(0, call.input().rank()));
}

Term AlongChannels(const Term& vector, const Type& like) {
  Shape shape(like.rank() - 1, 1);
  shape.front() = like.shape[1];
  return vector.Reshape(shape);
}

}  // namespace graphopt
