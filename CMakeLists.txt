cmake_minimum_required(VERSION 3.26)
project(kernship VERSION 0.1.0 LANGUAGES CXX)

option(KERNSHIP_PYTHON "Build the Python extension" OFF)
option(KERNSHIP_TESTS "Build the C++ tests, examples and benchmarks" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter)
include(cmake/Dependencies.cmake)

set(generated "${CMAKE_BINARY_DIR}/generated")
add_custom_command(
  OUTPUT "${generated}/op_generated.h"
  COMMAND "${KERNSHIP_FLATC}" --cpp --gen-object-api --reflect-types --scoped-enums --cpp-std c++17
          -o "${generated}" "${PROJECT_SOURCE_DIR}/src/op/op.fbs"
  DEPENDS src/op/op.fbs
  VERBATIM)
add_custom_target(kernship_schema DEPENDS "${generated}/op_generated.h")

# Every host links its own copy of the core, so that each is one self-contained file.
file(GLOB core_sources CONFIGURE_DEPENDS src/op/*.cpp src/runtime/*.cpp)
add_library(kernship_core STATIC ${core_sources})
add_dependencies(kernship_core kernship_schema)
target_include_directories(kernship_core PUBLIC include src)
target_include_directories(kernship_core SYSTEM PUBLIC
  "${generated}" "${KERNSHIP_FLATBUFFERS_INCLUDE}" "${KERNSHIP_DLPACK_INCLUDE}"
  "${KERNSHIP_XXHASH_INCLUDE}" "${KERNSHIP_CUDA_INCLUDE}")
target_compile_definitions(kernship_core PUBLIC KERNSHIP_VERSION="${PROJECT_VERSION}")
target_compile_options(kernship_core PUBLIC -Wall -Wextra -ffunction-sections -fdata-sections)
target_link_libraries(kernship_core PUBLIC ${CMAKE_DL_LIBS})

add_library(kernship_emulation OBJECT EXCLUDE_FROM_ALL
  src/emulation/host_driver.cpp src/emulation/host_graphs.cpp
  src/emulation/host_cublas_lt.cpp src/emulation/host_matrices.cpp)
target_link_libraries(kernship_emulation PUBLIC kernship_core)

function(kernship_host name)
  add_library(${name} SHARED ${ARGN})
  target_link_libraries(${name} PRIVATE kernship_core)
  target_link_options(${name} PRIVATE -Wl,--gc-sections -Wl,-z,nodelete
    "-Wl,--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
endfunction()

file(GLOB c_host_sources CONFIGURE_DEPENDS src/hosts/c/*.cpp)
kernship_host(kernship ${c_host_sources})
target_include_directories(kernship SYSTEM PRIVATE "${KERNSHIP_JSON_INCLUDE}")
add_library(kernship::kernship ALIAS kernship)
target_include_directories(kernship INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" $<INSTALL_INTERFACE:include>)
target_include_directories(kernship SYSTEM INTERFACE "$<BUILD_INTERFACE:${KERNSHIP_DLPACK_INCLUDE}>")
target_compile_features(kernship INTERFACE cxx_std_20)

add_library(kernship_node OBJECT src/hosts/node.cpp)
target_link_libraries(kernship_node PUBLIC kernship_core)

kernship_host(kernship_onnxruntime src/hosts/onnxruntime/library.cpp src/hosts/onnxruntime/node.cpp)
target_link_libraries(kernship_onnxruntime PRIVATE kernship_node)
target_include_directories(kernship_onnxruntime SYSTEM PRIVATE "${KERNSHIP_ORT_INCLUDE}")

include(cmake/TensorRT.cmake)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(kernshipConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS kernship EXPORT kernshipTargets LIBRARY DESTINATION lib)
install(TARGETS kernship_onnxruntime LIBRARY DESTINATION lib)
install(EXPORT kernshipTargets NAMESPACE kernship:: DESTINATION lib/cmake/kernship)
install(FILES cmake/kernshipConfig.cmake "${CMAKE_BINARY_DIR}/kernshipConfigVersion.cmake"
  DESTINATION lib/cmake/kernship)
install(DIRECTORY include/kernship "${KERNSHIP_DLPACK_INCLUDE}/dlpack" DESTINATION include)

if(KERNSHIP_PYTHON)
  find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB python_sources CONFIGURE_DEPENDS src/hosts/python/*.cpp)
  nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${python_sources})
  target_link_libraries(_native PRIVATE kernship_emulation kernship_core)
  nanobind_add_stub(_native_stub MODULE _native OUTPUT _native.pyi
    PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)
  install(TARGETS _native LIBRARY DESTINATION .)
  install(FILES "${CMAKE_BINARY_DIR}/_native.pyi" DESTINATION .)
endif()

if(KERNSHIP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  add_subdirectory(tests/simulator)
  if(TARGET kernship_tensorrt)
    add_subdirectory(tests/tensorrt_host)
  endif()
  list(APPEND CMAKE_PREFIX_PATH "${deps}")
  add_subdirectory(examples/cpp)
  add_subdirectory(benchmarks)
endif()
