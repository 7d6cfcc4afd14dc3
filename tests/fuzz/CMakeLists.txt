# Builds the core again under sanitizers. None of this is built by default:
#   sanitize        runs the fuzzers from seeds and the tests of faults under ASan and UBSan, and the
#                   tests of threads under TSan
#   <name>_fuzzer   is a libFuzzer program, in a build with clang and KERNSHIP_LIBFUZZER
option(KERNSHIP_LIBFUZZER "Drive the fuzzers with libFuzzer" OFF)

# Only so that clang-tidy finds each file once, with plain flags.
file(GLOB fuzz_sources CONFIGURE_DEPENDS *.cpp)
add_library(kernship_fuzz_sources OBJECT EXCLUDE_FROM_ALL ${fuzz_sources})
target_link_libraries(kernship_fuzz_sources PRIVATE kernship_core)
target_include_directories(kernship_fuzz_sources PRIVATE ../cpp)
set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)

find_package(GTest CONFIG REQUIRED HINTS "${deps}")
set(host_sources emulation/host_driver.cpp emulation/host_graphs.cpp
  emulation/host_cublas_lt.cpp emulation/host_matrices.cpp
  hosts/node.cpp hosts/tensorrt/layer.cpp hosts/tensorrt/shapes.cpp)
list(TRANSFORM host_sources PREPEND "${PROJECT_SOURCE_DIR}/src/")

function(sanitized_core name)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${core_sources} ${c_host_sources} ${host_sources})
  add_dependencies(${name} kernship_schema)
  target_include_directories(${name} PUBLIC ../cpp "${KERNSHIP_JSON_INCLUDE}"
    $<TARGET_PROPERTY:kernship_core,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_definitions(${name} PUBLIC _GLIBCXX_ASSERTIONS
    $<TARGET_PROPERTY:kernship_core,INTERFACE_COMPILE_DEFINITIONS>)
  target_compile_options(${name} PUBLIC -g1 -UNDEBUG -fno-sanitize-recover=all ${ARGN})
  target_link_options(${name} PUBLIC ${ARGN})
  target_link_libraries(${name} PUBLIC ${CMAKE_DL_LIBS})
  target_precompile_headers(${name} PRIVATE <algorithm> <map> <mutex> <random> <sstream>
    "${PROJECT_SOURCE_DIR}/src/op/op.hpp")
endfunction()

function(sanitized_program name core)
  add_executable(${name} EXCLUDE_FROM_ALL ${ARGN})
  target_link_libraries(${name} PRIVATE ${core})
  # The runtime finds the emulated driver among the program's symbols.
  set_target_properties(${name} PROPERTIES ENABLE_EXPORTS ON)
endfunction()

function(sanitized_run name)
  add_custom_target(run_${name} COMMAND ${ARGN} DEPENDS ${name} VERBATIM)
  add_dependencies(sanitize run_${name})
endfunction()

if(KERNSHIP_LIBFUZZER)
  sanitized_core(core_asan -O2 -fsanitize=fuzzer,address,undefined)
  foreach(name cubin expr op safetensors)
    sanitized_program(${name}_fuzzer core_asan ${name}_fuzzer.cpp libfuzzer.cpp)
  endforeach()
  return()
endif()

# Optimising would take longer than these runs do.
add_custom_target(sanitize)
sanitized_core(core_asan -O0 -fsanitize=address,undefined)
set(fuzzers cubin expr op safetensors)
set(counts 20000 2000 3000 2000)
foreach(name count IN ZIP_LISTS fuzzers counts)
  sanitized_program(${name}_fuzzer core_asan ${name}_fuzzer.cpp seeded.cpp)
  sanitized_run(${name}_fuzzer ${name}_fuzzer ${count})
endforeach()
sanitized_program(faults_asan core_asan ../cpp/driver_fault_test.cpp)
sanitized_run(faults_asan faults_asan --gtest_brief=1)

sanitized_core(core_tsan -O0 -fsanitize=thread)
sanitized_program(threads_tsan core_tsan ../cpp/thread_test.cpp)
# Before GCC 14, TSan cannot start where a kernel randomises addresses widely. A container may
# forbid turning that off.
execute_process(COMMAND setarch -R true RESULT_VARIABLE forbidden ERROR_QUIET)
if(NOT forbidden)
  set(fixed_addresses setarch -R)
endif()
sanitized_run(threads_tsan ${fixed_addresses} $<TARGET_FILE:threads_tsan> --gtest_brief=1)
foreach(name faults_asan threads_tsan)
  target_link_libraries(${name} PRIVATE GTest::gtest_main)
endforeach()
