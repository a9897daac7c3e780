"""Models and programs that the tests and benchmarks share."""
