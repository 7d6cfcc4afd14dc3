cmake_minimum_required(VERSION 3.20)
project(kernship_benchmarks CXX)

if(NOT TARGET kernship::kernship)
  find_package(kernship REQUIRED)
endif()
include(../examples/cpp/cuda_driver.cmake)

add_executable(launch_overhead launch_overhead.cpp)
target_link_libraries(launch_overhead PRIVATE kernship::kernship cuda_driver)
