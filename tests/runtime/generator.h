#pragma once

#include <random>
#include <string>

namespace graphopt {

// A region's body in the text form. It tries calls at random, those that mix the rows among them,
// and keeps the ones that the runtime accepts.
std::string GenerateBody(std::mt19937& rng);

}  // namespace graphopt
