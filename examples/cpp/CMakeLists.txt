# cmake -S examples/cpp -B out -Dkernship_DIR="$(python -c 'import kernship; print(kernship.cmake_dir())')"
# run_model is built only with -DCMAKE_PREFIX_PATH=<an ONNX Runtime release>.
cmake_minimum_required(VERSION 3.20)
project(kernship_examples CXX)

if(NOT TARGET kernship::kernship)
  find_package(kernship REQUIRED)
endif()
include(cuda_driver.cmake)

foreach(name generate run_op)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE kernship::kernship cuda_driver)
endforeach()

find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ORT_LIBRARY onnxruntime)
if(NOT ORT_INCLUDE OR NOT ORT_LIBRARY)
  message(STATUS "Not building run_model: ONNX Runtime was not found")
  return()
endif()
add_executable(run_model run_model.cpp)
target_compile_features(run_model PRIVATE cxx_std_20)
target_include_directories(run_model SYSTEM PRIVATE "${ORT_INCLUDE}")
target_link_libraries(run_model PRIVATE "${ORT_LIBRARY}")
target_link_options(run_model PRIVATE -Wl,--allow-shlib-undefined)
