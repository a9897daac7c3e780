#include "eval/weight_notes.h"

#include <fnmatch.h>

namespace graphopt {
namespace {

std::vector<std::string> ReadNames(Json list) {
  std::vector<std::string> names;
  for (const Json name : list.items()) names.emplace_back(name.string());
  return names;
}

// A list, or the start and the step of a progression.
Elements ReadElements(Json written, int64_t count) {
  Elements elements;
  if (written.kind() == Json::Kind::kArray) {
    for (const Json element : written.items()) elements.push_back(element.real());
    if (std::ssize(elements) != count) Fail("it has {} values, not {}", elements.size(), count);
    return elements;
  }
  const auto [start, step] = written.Fields({"start", "step"});
  if (!start || !step) Fail("it needs a start and a step");
  for (int64_t i = 0; i < count; ++i)
    elements.push_back(start->real() + step->real() * static_cast<double>(i));
  return elements;
}

}  // namespace

WeightNotes::WeightNotes(const Module& module) {
  if (!module.meta.starts_with('{')) return;
  meta_ = ParseJson(module.meta);
  const std::optional<Json> notes = Json(meta_, 0).Find("weights");
  if (notes) At([] { return "the graph's meta.weights"; }, [&] { Read(*notes); });
}

void WeightNotes::Read(Json notes) {
  if (const std::optional<Json> ties = notes.Find("tied")) {
    for (const Json tie : ties->items()) {
      for (const std::string& name : ties_.emplace_back(ReadNames(tie)))
        tie_of_[name] = ties_.size() - 1;
    }
  }
  if (const std::optional<Json> names = notes.Find("unused")) unused_ = ReadNames(*names);
  if (const std::optional<Json> patterns = notes.Find("ignored")) ignored_ = ReadNames(*patterns);
  if (const std::optional<Json> defaults = notes.Find("defaults")) {
    for (const auto& [key, value] : defaults->members()) defaults_.emplace(key, value);
  }
}

std::vector<std::string> WeightNotes::NamesOf(const std::string& key) const {
  std::vector<std::string> names = {key};
  if (const auto tie = tie_of_.find(key); tie != tie_of_.end())
    std::ranges::remove_copy(ties_[tie->second], std::back_inserter(names), key);
  return names;
}

bool WeightNotes::Ignores(const std::string& name) const {
  return std::ranges::any_of(ignored_, [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

std::optional<StoredTensor> WeightNotes::DefaultOf(std::string_view key, const Type& type) const {
  const auto found = defaults_.find(key);
  if (found == defaults_.end() || !type.is_tensor() ||
      !std::ranges::all_of(type.shape, &Size::is_constant))
    return std::nullopt;
  return At([&] { return fmt::format("the graph's default for '{}'", key); },
            [&] {
              Elements elements = ReadElements(found->second, CountElements(ToDims(type.shape)));
              for (double& element : elements) element = RoundTo(type.dtype, element);
              const auto allocated = StoredTensor::Allocate(type.dtype, ToDims(type.shape));
              EncodeElements(type.dtype, elements, allocated.second);
              return allocated.first;
            });
}

}  // namespace graphopt
