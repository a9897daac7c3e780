// One entry of the op table: all that graphopt knows of an op, declared in one place.
//
//   table.Add("aten.relu(Tensor self) -> Tensor")
//       .Spelled("torch.nn.functional.relu", "Tensor input:self, bool inplace=False")
//       .Typed(...)
//       .Evaluated(...);
//
// Only the schema is required. Whatever an entry leaves out makes passes more careful.
#pragma once

#include <absl/container/inlined_vector.h>

#include <bitset>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/conditions.h"
#include "ops/invocation.h"
#include "ops/pullback.h"
#include "ops/schema.h"
#include "ops/tensor.h"

namespace graphopt {

using Results = absl::InlinedVector<Type, 1>;

// Independent calls that differ only in their tensor operands, whose types are equal but for
// strides and for what their op leaves free. The Invocation is the first of them, and its Refs
// belong to the builder.
class Siblings : public Invocation {
 public:
  explicit Siblings(const Invocation& first) : Invocation(first) {}
  virtual ~Siblings() = default;

  virtual int64_t count() const = 0;
  // What each of them passes.
  virtual Args Each(std::string_view name) const = 0;
  // Whether nothing else reads what they pass.
  virtual bool AreOnlyReaders(std::string_view name) const = 0;
  // Concatenates tensors, as a view where they are neighbours in one.
  virtual Arg Stack(const Args& tensors, int axis) const = 0;
  virtual Arg Cat(const Args& tensors, int axis) const = 0;
  // A constant vector of int64, on the device of the first tensor.
  virtual Arg Integers(const Shape& values) const = 0;

  // Whether all of them pass the same thing.
  bool shared(std::string_view name) const;
  Arg Stacked(std::string_view name) const { return Stack(Each(name), 0); }
  // None if they leave it out.
  Arg Concatenated(std::string_view name, int axis) const {
    return has(name) ? Cat(Each(name), axis) : Arg();
  }
};

// What siblings may differ in: the length of one axis of an operand, or else a whole argument.
struct VaryingArgument {
  std::string parameter;
  std::optional<int> axis;
};

// Gives each result's dtype, shape, strides and device; `requires_grad` is filled in afterwards.
using TypeRule = std::function<Results(const Invocation&)>;
// Fills in results that have been allocated as the type rule says, or for a view redirects them.
using Kernel = std::function<void(const Evaluation&, absl::Span<Tensor> results)>;
// The same call in other ops, with equal types, strides and aliasing. Returns what Emit would.
using Expansion = std::function<Arg(Builder&, const Invocation&)>;
// Returns all the siblings' results, with any strides: stacked on a new first axis, or as a list.
using BatchRule = std::function<Arg(Builder&, const Siblings&)>;

// Returns the gradient of a parameter, None for zero, or a list for several parameters or tensors.
// The caller undoes broadcasting and promotion.
using DerivativeRule = std::function<Arg(const Pullback&)>;
// For a view: its operand as it would be after `values` were written through one of its results.
using WriteBack = std::function<Arg(Builder&, const Invocation&, size_t result, const Arg& values)>;

struct Derivative {
  std::vector<std::string> parameters;
  DerivativeRule rule;
};

// What the strides of an op's operands can change, other than its speed.
enum class StrideUse : uint8_t {
  kIgnored,       // Nothing: its results' strides follow from their shapes.
  kChannelsLast,  // Its results' strides, for operands of rank 4 or 5; for other ranks nothing.
  kPropagated,    // Its results' strides.
  kViewOrCopy,    // Its results' strides, and whether they alias the operand.
  kObserved,      // Its results' values, or whether it raises.
};

// What an op is, for code that must not need its name.
enum class Trait : uint8_t {
  kPointwise,
  kReduction,
  kSum,
  kMean,
  kConvolution,
  kAttention,
  kConcat,  // `cat` or `stack`.
  kCast,
  kCopy,
  kZeros,
  kCustom,  // A plugin's.

  kReadsOnlyShape,
  kGathers,         // It reads only those elements of its first operand that it returns.
  kCopiesStrided,   // Or takes a slower path, for an operand that is not contiguous.
  kSavesNoOperand,  // For the backward. Nor does a view, with or without this.
  kChecksData,      // Some data make it raise, as a bad index does, so it is never dead code.
  kRoundsBetter,    // Its result than its operands, as with a difference or a sine.
  kAccumulates,     // From +0, so the sign of a zero neither leaves nor passes it.
  kNeverNegative,
  kKeepsSign,  // It gives -0 only for -0.
  kCount,
};

// What an operand is to its op.
enum class OperandRole : uint8_t {
  kAddend,    // It gets the result's gradient as it is.
  kPositive,  // A divisor, or what goes under a root or a logarithm.
  kIndex,
};

// The parameters that a matmul multiplies.
struct MatmulForm {
  std::string_view left, right;
  int rank = 0;  // Of both; zero if it takes any.
  bool transposes_right = false;

  bool broadcasts() const { return rank == 0 && !transposes_right; }
};

// How the layout algebra sees through an op.
enum class LayoutKind : uint8_t {
  kNone,
  kSlice,    // Each result is a range of one axis.
  kReshape,  // It keeps the elements in row-major order.
  kPermute,
};

// Which pass of the batching engine takes an op. Nothing else goes by this.
enum class Family : uint8_t {
  kLinear,
  kMatmul,
  kDetach,
  kLayerNorm,
  kPointwise,
  kReduction,
  kView,
  kEmbedding,
  kPerChannel,
  kConvolution,
  kAttention,
  kWrite,
  kCustom,  // A plugin's.
};

enum class Autocast : uint8_t {
  kNone,
  kLower,         // Floating operands other than float64 are cast to the autocast dtype.
  kLowerOnGpu,    // The same, except on a CPU.
  kFloat32,       // 16-bit operands are cast to float32.
  kFloat32OnGpu,  // The same, except on a CPU.
};

// A name for an op other than its own. Methods start with a dot.
struct Spelling {
  std::string target;
  // Empty if they are the op's. Otherwise they pass to the op's by name; one that the op lacks must
  // have its default value, unless its name starts with an underscore.
  std::vector<Parameter> parameters;
};

struct Op {
  Schema schema;
  std::string name;  // Without "aten." and ".default": "cat", "add.Tensor", "operator.getitem".
  // An ATen op `f` is also "aten.f", "torch.f" and, if its first parameter is `self`, a method.
  std::vector<Spelling> spellings;

  std::bitset<static_cast<size_t>(Trait::kCount)> traits;
  std::vector<std::pair<OperandRole, std::string>> roles;
  std::optional<MatmulForm> matmul;

  // An op without a type rule, a kernel or derivatives gets them from its expansion.
  TypeRule type_rule;
  Kernel kernel;
  Expansion normal_form;  // For another way to write something. Bit-exact.
  Expansion lowering;     // For a composite that `post_grad` graphs do not hold.
  BatchRule batch_rule;
  Family family = Family::kPointwise;
  std::vector<VaryingArgument> batch_varying;
  std::function<bool(const Invocation&)> batch_condition;  // If the rule is for some calls only.
  // For calls of unequal width, which differ in these arguments and pass the same things otherwise.
  BatchRule wide_rule;
  std::vector<VaryingArgument> wide_varying;
  std::vector<Derivative> derivatives;
  // For differentiating: the call in ops that have derivatives, and write only through `copy_`.
  Expansion training_form;
  WriteBack write_back;

  // Corrects the effects that the schema implies, for those that depend on arguments.
  std::function<void(const Invocation&, Effects&)> effects_rule;
  // Whether the result has the first operand's values, dtype, shape and device.
  std::function<bool(const Invocation&)> is_no_op;
  // What its function in torch.nn.functional checks beyond ATen. A call that fails stays unknown.
  std::function<bool(const Invocation&)> wrapper_check;
  // Arithmetic operations; by default one for each element of the largest operand or result.
  std::function<double(const Invocation&, const Type& result)> flops;
  double overhead = 1;  // What it does before it reaches its data, in plain calls.

  LayoutKind layout_kind = LayoutKind::kNone;
  StrideUse stride_use = StrideUse::kObserved;
  Autocast autocast = Autocast::kNone;
  // How many leading results take a gradient from the operands.
  size_t differentiable_results = SIZE_MAX;
  // The parameters whose values get a gradient, if not all: `type_as` reads only `other`'s dtype.
  std::vector<std::string> gradient_parameters;
  // Parameters where a small relative error stays small: a factor, but not a divisor or an operand
  // of an equality. Only what reaches such parameters alone may be saved in FP8.
  std::vector<std::string> rounding_tolerant;
  std::function<bool(const Invocation&)> rounding_condition;  // If that depends on arguments.
  // For a call of the backward: an equal one in which a rounded operand does less harm.
  Expansion rounding_form;
  const Op* functional = nullptr;  // For an in-place variant, the op that it stores the result of.

  Op& Spelled(std::string_view target, std::string_view parameters = {});
  template <std::same_as<Trait>... Traits>
  Op& Is(Traits... each) {
    (traits.set(static_cast<size_t>(each)), ...);
    return *this;
  }
  Op& Takes(OperandRole role, std::string parameter);
  Op& Multiplies(MatmulForm form);
  Op& Typed(TypeRule rule, StrideUse use);
  Op& Evaluated(Kernel rule);
  Op& NormalizedAs(Expansion rule);
  Op& LoweredAs(Expansion rule);
  Op& Batched(Family selection, BatchRule rule, std::vector<VaryingArgument> varying = {});
  Op& BatchedOnlyIf(std::function<bool(const Invocation&)> condition);
  Op& Widened(BatchRule rule, std::vector<VaryingArgument> varying);
  // `parameters` has spaces between the names. A later rule for the same ones replaces an earlier.
  Op& Derived(std::string_view parameters, DerivativeRule rule);
  Op& TrainedAs(Expansion rule);
  Op& WrittenBack(WriteBack rule);
  Op& WithEffects(std::function<void(const Invocation&, Effects&)> rule);
  Op& NoOpIf(std::function<bool(const Invocation&)> rule);
  Op& Costing(std::function<double(const Invocation&, const Type&)> rule);
  Op& WithOverhead(double calls);
  Op& Maps(LayoutKind map);
  Op& Strides(StrideUse use);
  Op& UnderAutocast(Autocast policy);
  Op& Differentiable(size_t results, std::vector<std::string> parameters = {});
  Op& CheckedInPython(std::function<bool(const Invocation&)> check);
  Op& ToleratesRounding(std::vector<std::string> parameters,
                        std::function<bool(const Invocation&)> condition = {});
  Op& RoundedAs(Expansion rule);
  // Shorthands for effects that no argument changes.
  Op& Random();
  Op& Ordered();
  Op& Barrier();

  bool is(Trait trait) const { return traits[static_cast<size_t>(trait)]; }
  bool HasRole(std::string_view parameter, OperandRole role) const;
  bool PassesGradientTo(size_t parameter) const;
  // Whether its own target is an overload that PyTorch can call, rather than a Python function.
  bool is_overload() const { return name != schema.target; }
  // What stands in for a type rule or a kernel that it lacks.
  const Expansion& definition() const { return expansion() ? expansion() : training_form; }
  const Expansion& expansion() const { return normal_form ? normal_form : lowering; }
};

// In the result, operands are the indices of the call's Refs.
Effects EffectsOf(const Invocation& call);

// Whether the call's operand for `parameter` may be rounded: see `Op::rounding_tolerant`.
bool ToleratesRounding(const Invocation& call, std::string_view parameter);

// The dtype that autocast gives an operand of `op` before the op sees it.
DType AutocastDType(const Op& op, Mode mode, const Type& operand);

// Runs the op's type rule, or traces its expansion, and applies autocast and grad mode.
Results InferResults(const OpTable& ops, const Invocation& call);

}  // namespace graphopt
