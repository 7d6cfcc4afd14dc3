find_package(GTest CONFIG REQUIRED HINTS "${deps}")

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(kernship_tests ${test_sources})
target_link_libraries(kernship_tests PRIVATE kernship kernship_emulation kernship_tensorrt_body
  kernship_core GTest::gtest_main)
# Optimising the tests takes longer than running them.
target_compile_options(kernship_tests PRIVATE -O0)
# libkernship.so finds the emulated driver among the executable's symbols.
set_target_properties(kernship_tests PROPERTIES ENABLE_EXPORTS ON)
include(GoogleTest)
gtest_discover_tests(kernship_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)

# A Python test compiles this file. The target is only so that clang-tidy finds its flags.
add_library(kernship_host_cuda OBJECT EXCLUDE_FROM_ALL ../end_to_end/host_cuda.cpp)
target_link_libraries(kernship_host_cuda PRIVATE kernship_core)
