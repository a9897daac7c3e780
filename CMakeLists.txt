cmake_minimum_required(VERSION 3.22)
project(graphopt VERSION 0.1.0 LANGUAGES CXX)

option(GRAPHOPT_TESTS "Build the C++ tests" OFF)
option(GRAPHOPT_PYTHON "Build the Python extension" OFF)
option(GRAPHOPT_WERROR "Treat warnings as errors" OFF)

include(tools/cmake/toolchain.cmake)
include(tools/cmake/dependencies.cmake)
include(tools/cmake/report_page.cmake)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cc passes/*.cc)
list(FILTER library_sources EXCLUDE REGEX "/src/python/")
add_library(graphopt STATIC ${library_sources})
target_include_directories(graphopt PUBLIC include PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(graphopt PUBLIC absl::status absl::statusor PRIVATE graphopt_internals)
target_precompile_headers(graphopt PRIVATE tools/cmake/precompiled.h)

file(GLOB cli_sources CONFIGURE_DEPENDS tools/cli/*.cc)
add_executable(graphopt_cli ${cli_sources})
set_target_properties(graphopt_cli PROPERTIES OUTPUT_NAME graphopt RUNTIME_OUTPUT_DIRECTORY bin)
target_compile_definitions(graphopt_cli PRIVATE GRAPHOPT_VERSION="${PROJECT_VERSION}")
target_link_libraries(graphopt_cli PRIVATE graphopt graphopt_internals CLI11::CLI11)

if(GRAPHOPT_PYTHON)
  include(tools/cmake/python.cmake)
endif()

if(GRAPHOPT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
