// Views, which become addressing, and concats.
#include <numeric>

#include "ops/geometry.h"
#include "runtime/lowerings/lowering.h"

namespace graphopt::tiles {
namespace {

const View& SourceOf(const Site& s) { return s.builder.ViewOf(s["self"]); }

// A row's elements that come before the row axis.
int64_t CountLeading(const Type& type) {
  const Extents extents = ExtentsOf(type);
  return std::accumulate(extents.begin(), extents.begin() + RowAxis(type).value_or(0), int64_t{1},
                         std::multiplies());
}

Views Copy(const Site& s) {
  const View copy = s.steps.Map(Function::kCopy, {SourceOf(s)});
  s.builder.OnGradient(copy, [&builder = s.builder, source = s["self"]](const View& gradient) {
    builder.AddGradient(source, gradient);
  });
  return {*copy.Reshape(s.extents())};
}

Views Reshape(const Site& s) {
  if (CountLeading(s.tensor("self")) != CountLeading(s.results[0])) GiveUp("it mixes the rows");
  const std::optional<View> view = SourceOf(s).Reshape(s.extents());
  return view ? Views{*view} : Copy(s);
}

// A part that has lost the axis is one element thick.
View PartOf(const Site& s, size_t result, int64_t start, int64_t step = 1) {
  const int axis = s.axis("dim");
  if (RowAxis(s.tensor("self")) == axis) GiveUp("it takes only some of the rows");
  const Extents extents = s.extents(result);
  const bool keeps_axis = std::ssize(extents) == SourceOf(s).rank();
  View part = SourceOf(s).Narrow(axis, start, keeps_axis ? extents[axis] : 1, step);
  return keeps_axis ? part : part.Squeeze(axis);
}

Views Split(const Site& s) {
  Views parts;
  int64_t start = 0;
  for (size_t i = 0; i < s.results.size(); ++i) {
    const View& part = parts.emplace_back(PartOf(s, i, start));
    start += part.rank() == SourceOf(s).rank() ? part.extents[s.axis("dim")] : 1;
  }
  return parts;
}

Views Concat(const Site& s) {
  const View whole = s.steps.NewTile(s.extents());
  const int axis = s.axis("dim");
  int64_t start = 0;
  for (const Arg& part : s["tensors"].items()) {
    const View& source = s.builder.ViewOf(part);
    if (RowAxis(s.builder.tensor(part)) == std::nullopt) GiveUp("a part has no rows");
    const bool is_stacked = source.rank() < whole.rank();
    const int64_t length = is_stacked ? 1 : source.extents[axis];
    View place = whole.Narrow(axis, start, length);
    if (is_stacked) place = place.Squeeze(axis);
    s.steps.Place(place, source);
    s.builder.OnGradient(place, [&builder = s.builder, part](const View& gradient) {
      builder.AddGradient(part, gradient);
    });
    start += length;
  }
  return {whole};
}

}  // namespace

void AddLayoutLowerings(Lowerings& lowerings) {
  for (const char* name : {"alias", "detach", "reshape", "squeeze.dims", "unsqueeze"})
    lowerings[name] = {Reshape};
  lowerings["clone"] = {Copy};
  lowerings["permute"] = {[](const Site& s) { return Views{SourceOf(s).Permute(s.axes("dims"))}; }};
  lowerings["expand"] = {[](const Site& s) { return Views{SourceOf(s).BroadcastTo(s.extents())}; }};
  lowerings["select.int"] = {
      [](const Site& s) { return Views{PartOf(s, 0, ResolveSelect(s).constant())}; }};
  lowerings["slice.Tensor"] = {[](const Site& s) {
    const SliceRange range = ResolveSlice(s);
    return Views{PartOf(s, 0, range.start.constant(), range.step.constant())};
  }};
  for (const char* name : {"split_with_sizes", "unbind.int"}) lowerings[name] = {Split};
  for (const char* name : {"cat", "stack"}) lowerings[name] = {Concat};
}

}  // namespace graphopt::tiles
