// JSON's syntax, with nlohmann's parser as the oracle, and graphs that are written piece by piece.
#include "formats/json_text.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "formats/json.h"
#include "formats/text.h"

namespace graphopt {
namespace {

using namespace std::string_view_literals;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

void ExpectReadAsByLibrary(const std::string& text) {
  SCOPED_TRACE(text);
  const nlohmann::json expected = nlohmann::json::parse(text, nullptr, false);
  const auto read = [&] { return Json(ParseJson(text), 0).Dump(); };
  if (expected.is_discarded()) {
    EXPECT_THAT(read, ThrowsMessage<Invalid>(AllOf(HasSubstr("line "), Not(HasSubstr("zero")))));
  } else {
    EXPECT_EQ(nlohmann::json::parse(read()), expected);
  }
}

TEST(JsonTextTest, AgreesWithTheLibraryAtTheEdges) {
  for (const char* text : {"-0",
                           "-",
                           "00",
                           "-01",
                           "1e999",
                           "1e-999",
                           "9223372036854775807",
                           "9223372036854775808",
                           "-9223372036854775808",
                           "-9223372036854775809",
                           "18446744073709551616",
                           "NaN",
                           "-Infinity",
                           "True",
                           "nulll",
                           R"("\ud83d")",
                           R"("\ud83d\ude00")",
                           R"("\u0000")",
                           "\xEF\xBB\xBF[]",
                           " \xEF\xBB\xBF[]",
                           "\xEF\xBB[]",
                           "[1]\r\n\t",
                           "[1] [2]"}) {
    ExpectReadAsByLibrary(text);
  }
}

TEST(JsonTextTest, RefusesZeroBytes) {
  EXPECT_THAT([] { ParseJson("[]\0[]"sv); },
              ThrowsMessage<Invalid>("line 1, column 3: a zero byte follows the JSON"));
  EXPECT_THAT([] { ParseJson("[\0]"sv); }, ThrowsMessage<Invalid>(HasSubstr("line 1, column 2")));
}

Module LongChain() {
  std::string text = "graph(v0: f32[4]) {\n";
  for (int i = 0; i < 3000; ++i) text += fmt::format("v{} = relu(v{})\n", i + 1, i);
  return ParseText(text + "return v3000 }", OpTable::BuiltIn());
}

TEST(JsonTextTest, StreamsALongGraphInPieces) {
  const Module module = LongChain();
  std::vector<std::string> pieces;
  StreamJson(module)([&](std::string_view piece) { pieces.emplace_back(piece); });
  EXPECT_GT(pieces.size(), 1);
  const Module read = ReadJson(fmt::to_string(fmt::join(pieces, "")), OpTable::BuiltIn());
  EXPECT_EQ(PrintText(read, History::kOmit), PrintText(module, History::kOmit));
}

TEST(JsonTextTest, StopsStreamingWhenTheSinkFails) {
  const Module module = LongChain();
  int calls = 0;
  const auto fail = [&](std::string_view) { Fail("the disk is full at piece {}", ++calls); };
  EXPECT_THAT([&] { StreamJson(module)(fail); }, ThrowsMessage<Invalid>(HasSubstr("piece 1")));
  EXPECT_EQ(calls, 1);
}

}  // namespace
}  // namespace graphopt
