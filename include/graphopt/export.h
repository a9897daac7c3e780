#pragma once

// What a shared library of graphopt exports. All else is hidden.
#define GRAPHOPT_EXPORT __attribute__((visibility("default")))
