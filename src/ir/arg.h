// FX's argument forms.
#pragma once

#include <bit>
#include <concepts>
#include <string>
#include <variant>
#include <vector>

#include "ir/dtype.h"
#include "ir/size.h"

namespace graphopt {

// Stands for a value. In a node's arguments it indexes the node's operands, so that nodes which
// differ only in their operands share one interned argument list. A Builder numbers values its own
// way.
struct Ref {
  uint32_t index;
  bool operator==(const Ref&) const = default;
};

// Compares by bits: -0.0 is not 0.0, and NaN is itself.
struct Float {
  double value;
  bool operator==(const Float& other) const {
    return std::bit_cast<uint64_t>(value) == std::bit_cast<uint64_t>(other.value);
  }
};

// One of PyTorch's named constants, or Python's `...`.
struct Named {
  enum class Kind : uint8_t { kDevice, kLayout, kMemoryFormat, kEllipsis };
  Kind kind;
  std::string name;
  bool operator==(const Named&) const = default;
};

class Arg;
using Args = std::vector<Arg>;

struct Compound {
  // A slice has three items, a complex number two floats, and a dict alternates keys and values.
  enum class Kind : uint8_t { kList, kTuple, kSlice, kDict, kComplex };
  Kind kind;
  Args items;
  bool operator==(const Compound&) const;
};

class Arg {
 public:
  Arg() = default;  // None.
  Arg(std::same_as<bool> auto flag) : form_(flag) {}
  template <std::integral Int>
    requires(!std::same_as<Int, bool>)
  Arg(Int integer) : form_(Size(static_cast<int64_t>(integer))) {}
  Arg(Size size) : form_(std::move(size)) {}
  Arg(std::floating_point auto number) : form_(Float{number}) {}
  Arg(std::string text) : form_(std::move(text)) {}
  Arg(const char* text) : form_(std::string(text)) {}
  Arg(DType dtype) : form_(dtype) {}
  Arg(Named named) : form_(std::move(named)) {}
  Arg(Ref ref) : form_(ref) {}
  Arg(Compound compound) : form_(std::move(compound)) {}

  template <class Range = std::initializer_list<Arg>>
  static Arg List(const Range& items) {
    return Compound{Compound::Kind::kList, Args(items.begin(), items.end())};
  }
  static Arg MemoryFormat(std::string name) {
    return Named{Named::Kind::kMemoryFormat, std::move(name)};
  }

  // T is one of bool, Size (any integer), Float, std::string, DType, Named, Ref and Compound.
  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&form_);
  }
  template <class T>
  const T& get() const {
    return std::get<T>(form_);
  }
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(form_);
  }
  bool is_none() const { return is<std::monostate>(); }
  bool is(Compound::Kind kind) const { return is<Compound>() && get<Compound>().kind == kind; }
  bool is(Named::Kind kind) const { return is<Named>() && get<Named>().kind == kind; }
  bool is_sequence() const { return is(Compound::Kind::kList) || is(Compound::Kind::kTuple); }
  const Args& items() const { return get<Compound>().items; }

  // Calls `visit` on each leaf in order. A mutable argument lets it replace the leaf.
  template <class Visit>
  void ForEachLeaf(const Visit& visit) const {
    if (!is<Compound>()) return visit(*this);
    for (const Arg& item : items()) item.ForEachLeaf(visit);
  }
  template <class Visit>
  void ForEachLeaf(const Visit& visit) {
    if (!is<Compound>()) return visit(*this);
    for (Arg& item : std::get<Compound>(form_).items) item.ForEachLeaf(visit);
  }

  template <class Visit>
  void ForEachRef(const Visit& visit) const {
    ForEachLeaf([&](const Arg& leaf) {
      if (const Ref* ref = leaf.get_if<Ref>()) visit(*ref);
    });
  }
  // Replaces each Ref with `replacement(ref)`.
  template <class Replacement>
  void ReplaceRefs(const Replacement& replacement) {
    ForEachLeaf([&](Arg& leaf) {
      if (const Ref* ref = leaf.get_if<Ref>()) leaf = replacement(*ref);
    });
  }

  bool operator==(const Arg&) const = default;
  template <class H>
  friend H AbslHashValue(H state, const Arg& arg) {
    state = H::combine(std::move(state), arg.form_.index());
    if (arg.is<Ref>()) return H::combine(std::move(state), arg.get<Ref>().index);
    if (arg.is<Size>()) return H::combine(std::move(state), arg.get<Size>());
    if (arg.is<Float>()) return H::combine(std::move(state), arg.get<Float>().value);
    if (arg.is<std::string>()) return H::combine(std::move(state), arg.get<std::string>());
    if (arg.is<Compound>()) return H::combine(std::move(state), arg.items());
    return state;  // The other forms have too few values to crowd a table.
  }

 private:
  std::variant<std::monostate, bool, Size, Float, std::string, DType, Named, Ref, Compound> form_;
};

inline bool Compound::operator==(const Compound& other) const {
  return kind == other.kind && items == other.items;
}

}  // namespace graphopt
