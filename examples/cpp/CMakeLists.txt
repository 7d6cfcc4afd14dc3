# cmake -S examples/cpp -B out -Dkernship_DIR="$(python -c 'import kernship; print(kernship.cmake_dir())')" \
#       -DCMAKE_PREFIX_PATH=<an ONNX Runtime release>
cmake_minimum_required(VERSION 3.20)
project(kernship_examples CXX)

if(NOT TARGET kernship::kernship)
  find_package(kernship REQUIRED)
endif()
include(cuda_driver.cmake)

add_executable(run_op run_op.cpp)
target_link_libraries(run_op PRIVATE kernship::kernship cuda_driver)

find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)
add_executable(run_model run_model.cpp)
target_compile_features(run_model PRIVATE cxx_std_20)
target_include_directories(run_model SYSTEM PRIVATE "${ORT_INCLUDE}")
target_link_libraries(run_model PRIVATE "${ORT_LIBRARY}")
target_link_options(run_model PRIVATE -Wl,--allow-shlib-undefined)
