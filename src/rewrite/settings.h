// Typed options. A key is a global option, a pass's name, or `pass.option`.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "backends/target.h"
#include "ir/module.h"

namespace graphopt {

struct TuningTable;

using OptionValue = std::variant<bool, int64_t, double, std::string>;

struct Option {
  std::string name;
  OptionValue fallback;  // Gives the type too.
  std::string help;
  std::vector<std::string> choices;  // For a string; empty allows any.
  bool may_be_negative = false;
  int64_t Target::* by_target = nullptr;  // The real default, of which `fallback` is the CPU's.
  // Whether a value is a file's path, which if relative starts from the file that sets it.
  bool (*is_path)(std::string_view value) = nullptr;
  void (*check)(std::string_view value) = nullptr;  // Throws Invalid.
  bool is_list = false;                             // Then `is_path` is asked of each item.
};

// Items have commas between them, and may be in JSON's quotes. Several lines are one item.
std::vector<std::string> SplitList(std::string_view text);
std::string JoinList(const std::vector<std::string>& items);

Option OptionByTarget(std::string name, int64_t Target::* figure, std::string_view help);

std::string ToString(const OptionValue& value);

// Whether a pattern with the shell's wildcards names this dotted path, or a module that holds it.
bool MatchesPath(const std::string& pattern, const std::string& path);

class Settings {
 public:
  void Declare(const std::string& key, const Option& option);
  // Throws Invalid for an unknown key, or a value of the wrong type.
  void Set(std::string_view key, std::string_view text, std::string_view source = {});
  // Reads the targets and the tuning table, once every option is set. Throws Invalid.
  void LoadFiles();

  template <class T>
  const T& Get(std::string_view key) const {
    return std::get<T>(ValueOf(key));
  }
  std::vector<std::string> GetList(std::string_view key) const;
  const Option& DeclarationOf(std::string_view key) const { return Find(key).option; }
  const OptionValue& ValueOf(std::string_view key) const { return Find(key).value; }
  bool WasSet(std::string_view key) const { return Find(key).was_set; }
  std::map<std::string, OptionValue> All() const;

  // What the options `target` and `gpu_target` say for this module's inputs.
  const std::shared_ptr<const Target>& TargetFor(const Module& module) const;
  const std::shared_ptr<const Target>& cpu_target() const { return cpu_target_; }
  const std::shared_ptr<const Target>& gpu_target() const { return gpu_target_; }
  // Null without the option `tuning_table`.
  const TuningTable* tuning_table() const { return tuning_table_.get(); }
  // As a configuration file that means the same, with the defaults in comments.
  std::string Print(const Target& target) const;

 private:
  struct Entry {
    Option option;
    OptionValue value;
    bool was_set = false;
    std::string source;
  };
  const Entry& Find(std::string_view key) const;

  std::map<std::string, Entry, std::less<>> entries_;
  std::shared_ptr<const Target> cpu_target_, gpu_target_;  // The same, unless `target` is auto.
  std::shared_ptr<const TuningTable> tuning_table_;
};

}  // namespace graphopt
