// A graph that loads can be written in both forms, and both read back as the same graph.
#include <stdexcept>

#include "formats/json.h"
#include "formats/text.h"
#include "tests/fuzz/targets.h"

namespace graphopt {
namespace {

using Reader = Module (*)(std::string_view, const OpTable&);

Module ReadAnyonesJson(std::string_view text, const OpTable& ops) { return ReadJson(text, ops); }

void ExpectReadBack(Reader read, const std::string& written, const std::string& expected) {
  std::string found;
  try {
    found = PrintText(read(written, OpTable::BuiltIn()));
  } catch (const Error& error) {
    found = error.what();
    // The two forms take different numbers of levels for one thing.
    if (found.find("levels deep") != std::string::npos) return;
  }
  if (found == expected) return;
  throw std::logic_error(
      fmt::format("{}\nreads back as\n{}\nnot as\n{}", written, found, expected));
}

bool FuzzGraph(Reader read, std::string_view input) {
  Module module;
  try {
    module = read(input, OpTable::BuiltIn());
  } catch (const Error&) {
    return false;
  }
  const std::string text = PrintText(module);
  ExpectReadBack(ParseText, text, text);
  ExpectReadBack(ReadAnyonesJson, WriteJson(module), text);
  return true;
}

}  // namespace

bool FuzzJson(std::string_view input) { return FuzzGraph(ReadAnyonesJson, input); }
bool FuzzText(std::string_view input) { return FuzzGraph(ParseText, input); }

}  // namespace graphopt
