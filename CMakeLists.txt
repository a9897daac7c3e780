cmake_minimum_required(VERSION 3.22)
project(graphopt VERSION 0.1.0 LANGUAGES CXX)

option(GRAPHOPT_CLI "Build the command line" ON)
option(GRAPHOPT_INSTALL "Install the CMake package" ${PROJECT_IS_TOP_LEVEL})
option(GRAPHOPT_TESTS "Build the C++ tests" OFF)
option(GRAPHOPT_PYTHON "Build the Python extension" OFF)
option(GRAPHOPT_CUDA "Build the CUDA casts, graphopt::cuda" OFF)
option(GRAPHOPT_WERROR "Treat warnings as errors" OFF)

include(GNUInstallDirs)
include(tools/cmake/toolchain.cmake)
include(tools/cmake/dependencies.cmake)
include(tools/cmake/report_page.cmake)
include(tools/cmake/built_in_targets.cmake)
include(tools/cmake/add_plugin.cmake)

# The public headers. They are all that a plugin needs.
add_library(graphopt_plugin INTERFACE)
add_library(graphopt::plugin ALIAS graphopt_plugin)
target_include_directories(graphopt_plugin INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(graphopt_plugin INTERFACE cxx_std_17)

# The command line, the extension and the tests link these, since a shared library hides its insides.
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cc passes/*.cc)
list(FILTER library_sources EXCLUDE REGEX "/src/(kernels/|python/|api/(region|runner).cc)")
add_library(graphopt_objects OBJECT ${library_sources})
target_include_directories(graphopt_objects PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_include_directories(graphopt_objects PUBLIC src ${PROJECT_SOURCE_DIR})
target_link_libraries(graphopt_objects PUBLIC graphopt_plugin graphopt_warnings
  ${public_libraries} ${private_libraries} nlohmann_json::nlohmann_json)
# In brackets, since an absolute path would make ccache miss in every other checkout.
target_precompile_headers(graphopt_objects PRIVATE <tools/cmake/precompiled.h>)

include(tools/cmake/kernels.cmake)

add_library(graphopt $<TARGET_OBJECTS:graphopt_objects> $<TARGET_OBJECTS:graphopt_kernels>
  $<TARGET_OBJECTS:graphopt_region>)
add_library(graphopt::graphopt ALIAS graphopt)
set_target_properties(graphopt PROPERTIES LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(graphopt PUBLIC cxx_std_20)
target_link_libraries(graphopt PUBLIC graphopt_plugin ${public_libraries}
  PRIVATE ${private_libraries} hwy::hwy)

if(GRAPHOPT_CLI)
  file(GLOB cli_sources CONFIGURE_DEPENDS tools/cli/*.cc)
  add_executable(graphopt_cli ${cli_sources})
  add_executable(graphopt::cli ALIAS graphopt_cli)
  set_target_properties(graphopt_cli PROPERTIES OUTPUT_NAME graphopt RUNTIME_OUTPUT_DIRECTORY bin)
  target_compile_definitions(graphopt_cli PRIVATE GRAPHOPT_VERSION="${PROJECT_VERSION}")
  target_link_libraries(graphopt_cli PRIVATE graphopt_objects graphopt_kernels CLI11::CLI11)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux) # It then leaves out libhwy, unless the kernels call it.
    target_link_options(graphopt_cli PRIVATE LINKER:--as-needed)
  endif()
  target_precompile_headers(graphopt_cli PRIVATE <tools/cmake/precompiled.h>)
endif()

if(GRAPHOPT_INSTALL AND NOT SKBUILD)
  include(tools/cmake/install.cmake)
endif()

if(GRAPHOPT_PYTHON)
  include(tools/cmake/python.cmake)
endif()

if(GRAPHOPT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
