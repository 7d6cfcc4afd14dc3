# The tests compile the simulator themselves, for the processor at hand. This is for the linter.
file(GLOB simulator_sources CONFIGURE_DEPENDS *.cpp)
add_library(kernship_simulator OBJECT EXCLUDE_FROM_ALL ${simulator_sources})
target_compile_options(kernship_simulator PRIVATE -Wall -Wextra)
target_include_directories(kernship_simulator PRIVATE ${PROJECT_SOURCE_DIR}/src)
