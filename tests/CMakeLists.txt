file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cc)
list(FILTER test_sources EXCLUDE REGEX "/tests/(kernels/|fuzz/libfuzzer_entry)")
add_executable(graphopt_tests ${test_sources})
set_target_properties(graphopt_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(graphopt_tests PRIVATE graphopt_objects graphopt_kernels graphopt_region
  GTest::gmock GTest::gtest_main)
target_precompile_headers(graphopt_tests PRIVATE <tools/cmake/precompiled.h> <gmock/gmock.h>)
# The tests are small; optimizing them would only slow the build.
target_compile_options(graphopt_tests PRIVATE -O0)

add_test(NAME graphopt_tests COMMAND graphopt_tests --gtest_brief=1)
set_source_files_properties(fuzz/seeds_test.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS GRAPHOPT_TESTS_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")

add_executable(graphopt_fuzzer EXCLUDE_FROM_ALL
  fuzz/libfuzzer_entry.cc fuzz/graphs.cc fuzz/options.cc fuzz/rules.cc fuzz/sizes.cc)
set_target_properties(graphopt_fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(graphopt_fuzzer PRIVATE graphopt_objects -fsanitize=fuzzer)

# These take millions of numbers through the reference, so they are optimized.
file(GLOB kernel_test_sources CONFIGURE_DEPENDS kernels/*.cc)
add_executable(graphopt_kernel_tests ${kernel_test_sources})
set_target_properties(graphopt_kernel_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_include_directories(graphopt_kernel_tests PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(graphopt_kernel_tests PRIVATE graphopt_kernels GTest::gmock GTest::gtest_main)
add_test(NAME graphopt_kernel_tests COMMAND graphopt_kernel_tests --gtest_brief=1)
