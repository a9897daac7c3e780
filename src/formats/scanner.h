// Reads tokens for the text form and for size expressions.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "ir/arg.h"

namespace graphopt {

// Each call first skips white space and `#` comments. Failures throw Invalid.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  bool AtEnd() { return Peek() == '\0' && position_ == text_.size(); }
  char Peek();
  // Consumes `token` if it comes next. A word must come whole.
  bool Take(std::string_view token);
  void Expect(std::string_view token);

  std::string_view PeekIdentifier();  // Empty if none comes next.
  std::string_view Identifier();
  std::string String();  // In JSON's syntax.
  Arg Number();          // An integer, or a float if it has a point or an exponent.
  int64_t Integer();     // Also takes 8.0.
  // From an opening parenthesis to its partner, both included.
  std::string_view Parenthesized();

  // Calls `item` for each element of a list with commas that ends with `close`.
  template <class Item>
  void ListUntil(std::string_view close, const Item& item) {
    const Nested nested(*this);
    while (!Take(close)) {
      item();
      if (!Take(",")) return Expect(close);
    }
  }

  // Counts one level of nesting while it lives.
  class Nested {
   public:
    explicit Nested(Scanner& scanner);
    ~Nested() { --depth_; }
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;

   private:
    int& depth_;
  };

  // Offsets into the text: of the next token, and of the end of the last one.
  size_t TokenStart();
  size_t TokenEnd();
  void SkipCharacter();

  [[noreturn]] void Expected(std::string_view what);
  std::string Where() const;  // "line 3, column 7"

 private:
  std::string_view text_;
  size_t position_ = 0, token_end_ = 0, skipped_to_ = 0;
  int depth_ = 0;
};

std::string_view WithoutByteOrderMark(std::string_view text);
bool IsIdentifier(std::string_view text);
// "strided" for "torch.strided".
std::string WithoutTorch(std::string_view name);

using Symbols = std::map<std::string, Symbol, std::less<>>;

// Reads a size expression. A symbol that is not declared is any non-negative integer.
Size ScanSize(Scanner& scanner, const Symbols& symbols);
// The same for a text that holds nothing else.
Size ParseSize(std::string_view text, const Symbols& symbols);

}  // namespace graphopt
