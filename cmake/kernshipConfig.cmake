include("${CMAKE_CURRENT_LIST_DIR}/kernshipTargets.cmake")

# The library to pass to ONNX Runtime's RegisterCustomOpsLibrary.
get_filename_component(kernship_ONNXRUNTIME_LIBRARY
  "${CMAKE_CURRENT_LIST_DIR}/../../libkernship_onnxruntime.so" ABSOLUTE)
