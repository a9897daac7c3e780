// Other ways to write an op, for a host that lacks it. An entry's own expansion is tried first, so
// these are for the ops that graphopt takes as primitives. They need not keep strides.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "ops/op.h"

namespace graphopt {

// The call at hand, whose operands can be written into formulas.
class FormCall : public Invocation {
 public:
  FormCall(const Invocation& call, Builder& builder, const Invocation& original)
      : Invocation(call), builder_(builder), original_(original) {}

  Builder& builder() const { return builder_; }
  Term operator[](std::string_view name) const { return {builder_, Invocation::operator[](name)}; }
  Term Emit(std::string_view op, Args args) const {
    return {builder_, builder_.Emit(op, std::move(args))};
  }
  Type result(size_t index = 0) const { return InferResults(builder_.ops(), original_).at(index); }

  // These are on the device of the first result.
  Arg device() const;
  Term Number(const Arg& value, DType dtype) const;
  Term Range(const Size& length) const;

 private:
  Builder& builder_;
  const Invocation& original_;
};

// It may give up, and then the next is tried.
using Form = std::function<Arg(const FormCall&)>;

class FormTable {
 public:
  static const FormTable& BuiltIn();

  absl::Span<const Expansion> Of(const Op& op) const;

  // `names` are short names, with spaces between them.
  void Add(std::string_view names, const Form& form);
  // The form computes on 16-bit floats in float32, and its results are rounded once.
  void AddFormula(std::string_view names, const Form& form);

 private:
  void AddExpansion(std::string_view names, const Expansion& expansion);

  absl::flat_hash_map<std::string, std::vector<Expansion>> forms_;
};

// From the ops outside Core ATen to those within.
void AddMovementForms(FormTable& table);
void AddPointwiseForms(FormTable& table);
void AddLayerForms(FormTable& table);
void AddAttentionForms(FormTable& table);
// From Core ATen's ops to simpler ones, or to their equals, for hosts that take fewer.
void AddSimplerForms(FormTable& table);

// All of a tensor's axes, or those of `dim` if the call names any.
Arg ReducedAxes(const FormCall& call);
// A vector, so that it broadcasts along axis 1 of `like`.
Term AlongChannels(const Term& vector, const Type& like);

}  // namespace graphopt
