// Records JSON on a tape, as nlohmann's parser reads it.
#include <absl/strings/str_replace.h>

#include <nlohmann/json.hpp>

#include "formats/json_text.h"
#include "ir/error.h"
#include "ir/limits.h"

namespace graphopt {
namespace {

using Kind = JsonTape::Kind;

// Receives nlohmann's events, whose names it dictates.
class TapeRecorder {
 public:
  TapeRecorder(std::string_view text, const JsonStream& stream, std::string_view hint)
      : text_(text), hint_(hint), stream_(stream) {}
  JsonTape Finish() && { return std::move(tape_); }

  bool null() { return Leaf(Kind::kNull); }
  bool boolean(bool flag) { return Leaf(Kind::kBool, {}, flag ? 1 : 0); }
  bool number_integer(int64_t integer) { return Leaf(Kind::kInteger, {}, integer); }
  bool number_unsigned(uint64_t integer) {
    if (integer <= INT64_MAX) return number_integer(static_cast<int64_t>(integer));
    return number_float(static_cast<double>(integer), std::to_string(integer));
  }
  bool number_float(double real, const std::string& digits) {
    return Leaf(Kind::kFloat, digits, 0, real);
  }
  bool string(const std::string& text) { return Leaf(Kind::kString, text); }
  bool key(const std::string& text) { return Leaf(Kind::kString, text); }
  static bool binary(const nlohmann::json::binary_t&) { return false; }

  bool start_object(size_t) { return Open(Kind::kObject); }
  bool end_object() { return Close(); }
  bool start_array(size_t) {
    Open(Kind::kArray);
    if (long_depth_ == 0 && stream_.is_long && IsLong()) {
      long_depth_ = open_.size();
      kept_text_ = tape_.text.size();
    }
    return true;
  }
  bool end_array() {
    if (open_.size() == long_depth_) {
      long_depth_ = 0;
      tape_.tokens.back().kind = Kind::kStreamed;
      tape_.tokens.back().integer = static_cast<int64_t>(long_arrays_++);
    }
    return Close();
  }

  bool parse_error(size_t position, const std::string& token,
                   const nlohmann::json::exception& error) const {
    std::string_view message = error.what();
    const bool has_place = message.find(", column ") < message.find(": ");
    message.remove_prefix(has_place ? message.find(": ") + 2 : message.find("] ") + 2);
    // The library echoes all that it has read since the last string, which need not be text.
    const std::string cause =
        absl::StrReplaceAll(std::string(message), {{fmt::format("; last read: '{}'", token), ""}});
    Fail("{}: {:.200}{}{}", DescribePlace(text_, position - 1), cause, hint_.empty() ? "" : ". ",
         hint_);
  }

 private:
  uint32_t size() const { return static_cast<uint32_t>(tape_.tokens.size()); }

  void Push(Kind kind, std::string_view text, int64_t integer, double real) {
    const uint32_t end = size() + 1;
    tape_.tokens.emplace_back() = {kind, end, tape_.text.size(), text.size(), integer, real};
    if (!text.empty()) tape_.text += text;
  }
  bool Leaf(Kind kind, std::string_view text = {}, int64_t integer = 0, double real = 0) {
    Push(kind, text, integer, real);
    return Completed();
  }
  bool Open(Kind kind) {
    if (open_.size() >= kMaxNesting) Fail("the JSON is nested over {} levels deep", kMaxNesting);
    open_.push_back(size());
    Push(kind, {}, 0, 0);
    return true;
  }
  bool Close() {
    tape_.tokens[open_.back()].end = size();
    open_.pop_back();
    return Completed();
  }
  bool Completed() {
    if (long_depth_ != 0 && open_.size() == long_depth_) {
      stream_.on_item(long_arrays_, Json(tape_, open_.back() + 1));
      tape_.tokens.resize(open_.back() + 1);
      tape_.text.resize(kept_text_);
    }
    return true;
  }
  bool IsLong() const {
    std::vector<std::string_view> path;
    for (size_t level = 1; level < open_.size(); ++level) {
      if (tape_.tokens[open_[level - 1]].kind != Kind::kObject) return false;
      path.push_back(Json(tape_, open_[level] - 1).string());
    }
    return stream_.is_long(path);
  }

  std::string_view text_, hint_;
  const JsonStream& stream_;
  JsonTape tape_;
  std::vector<uint32_t> open_;
  size_t long_depth_ = 0;  // Of the array being streamed, or zero.
  size_t long_arrays_ = 0;
  size_t kept_text_ = 0;
};

}  // namespace

JsonTape ParseJson(std::string_view text, const JsonStream& stream, std::string_view hint) {
  TapeRecorder recorder(text, stream, hint);
  nlohmann::json::sax_parse(text.begin(), text.end(), &recorder);
  // The library takes a zero byte for the end, and would skip whatever follows.
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos)
    Fail("{}: a zero byte follows the JSON", DescribePlace(text, zero));
  return std::move(recorder).Finish();
}

}  // namespace graphopt
