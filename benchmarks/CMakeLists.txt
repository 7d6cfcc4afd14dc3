cmake_minimum_required(VERSION 3.20)
project(kernship_benchmarks CXX)

if(NOT TARGET kernship::kernship)
  find_package(kernship REQUIRED)
endif()
include(../examples/cpp/cuda_driver.cmake)

foreach(name export_call launch_overhead)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE kernship::kernship cuda_driver)
endforeach()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(tvm_ffi CONFIG QUIET)
if(tvm_ffi_FOUND)
  add_library(jit_peers MODULE jit_peers.cpp)
  target_link_libraries(jit_peers PRIVATE tvm_ffi::header tvm_ffi::shared cuda_driver)
endif()
