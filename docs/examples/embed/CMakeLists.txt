cmake_minimum_required(VERSION 3.22)
project(tiny LANGUAGES CXX)

if(GRAPHOPT_SOURCE) # A checkout, in place of an installed package.
  add_subdirectory(${GRAPHOPT_SOURCE} graphopt)
else()
  find_package(graphopt REQUIRED)
endif()

add_executable(tiny main.cc convert.cc)
target_link_libraries(tiny PRIVATE graphopt::graphopt)

add_executable(serve serve.cc)
target_link_libraries(serve PRIVATE graphopt::graphopt)
