cmake_minimum_required(VERSION 3.22)
project(acme LANGUAGES CXX)

find_package(graphopt REQUIRED)
graphopt_add_plugin(acme acme.cc fold_scale.cc snake.cc)

find_package(GTest REQUIRED NO_SYSTEM_ENVIRONMENT_PATH)
add_executable(acme_test acme_test.cc)
target_link_libraries(acme_test PRIVATE graphopt::graphopt GTest::gmock GTest::gtest_main)
target_compile_definitions(acme_test PRIVATE ACME_PLUGIN="$<TARGET_FILE:acme>")
add_dependencies(acme_test acme)
enable_testing()
add_test(NAME acme_test COMMAND acme_test)
