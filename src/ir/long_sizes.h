// For sizes over many symbols, whose length would make a graph's cost quadratic.
#pragma once

#include "ir/type.h"

namespace graphopt {

// Adding one at a time would copy the sum for each.
Size Sum(Shape sizes);

size_t CountTerms(const Size& size);
// About the length of its text, but zero for a constant.
size_t SymbolicLength(const Size& size);

inline size_t SymbolicLength(const Type& type) {
  size_t length = type.value ? SymbolicLength(*type.value) : 0;
  for (const Shape* sizes : {&type.shape, &type.strides}) {
    for (const Size& size : *sizes) length += SymbolicLength(size);
  }
  return length;
}

}  // namespace graphopt
