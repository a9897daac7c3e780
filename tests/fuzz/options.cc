// Reads the input as a configuration, as KEY=VALUE, as a target and as a tuning table. What is
// accepted reads back from the form in which graphopt prints it.
#include <stdexcept>

#include "api/job.h"
#include "backends/tuning/table.h"
#include "pipeline/configuration.h"
#include "tests/fuzz/targets.h"

namespace graphopt {
namespace {

// `print` reads YAML and prints it again.
template <class Print>
bool ReadsBack(const std::string& yaml, const Print& print) {
  std::string once, twice;
  try {
    once = print(yaml);
  } catch (const Error&) {
    return false;
  }
  try {
    twice = print(once);
  } catch (const Error& error) {
    twice = error.what();
  }
  if (twice != once) throw std::logic_error(fmt::format("{}\nreads back as\n{}", once, twice));
  return true;
}

// It stops short of Finish, which would open the files that the options name.
template <class Configure>
bool Accepts(const Configure& configure) {
  Configuration configuration(BuiltInCatalog().registry);
  try {
    configure(configuration);
  } catch (const Error&) {
    return false;
  }
  return true;
}

}  // namespace

bool FuzzOptions(std::string_view input) {
  const std::string yaml = std::string(input) + "\n";  // Without a line break it would be a path.
  bool is_accepted = Accepts([&](Configuration& options) { options.Set("config", yaml); });
  if (!input.starts_with("config=")) {
    is_accepted |=
        Accepts([&](Configuration& options) { options.Assign(std::string(input), "--set"); });
  }
  is_accepted |=
      ReadsBack(yaml, [](const std::string& text) { return PrintTarget(*LoadTarget(text)); });
  is_accepted |=
      ReadsBack(yaml, [](const std::string& text) { return PrintTable(LoadTable(text)); });
  return is_accepted;
}

}  // namespace graphopt
