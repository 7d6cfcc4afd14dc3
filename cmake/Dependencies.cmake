# Finds third-party headers and flatc. They are fetched unless KERNSHIP_DEPS_PREFIX already has them.
set(KERNSHIP_DEPS_PREFIX "" CACHE PATH
  "Prefix with DLPack, FlatBuffers, nlohmann/json, xxHash, cuda.h and ONNX Runtime")
set(deps "${KERNSHIP_DEPS_PREFIX}")
if(NOT deps)
  set(deps "${CMAKE_BINARY_DIR}/deps")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/fetch_dependencies.py" "${deps}"
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "Could not fetch the build's packages from conda-forge. This needs "
                        "py-rattler (pip install py-rattler), or set KERNSHIP_DEPS_PREFIX.")
  endif()
endif()

find_program(KERNSHIP_FLATC flatc HINTS "${deps}/bin" REQUIRED)
find_path(KERNSHIP_FLATBUFFERS_INCLUDE flatbuffers/flatbuffers.h HINTS "${deps}/include" REQUIRED)
find_path(KERNSHIP_DLPACK_INCLUDE dlpack/dlpack.h HINTS "${deps}/include" REQUIRED)
find_path(KERNSHIP_JSON_INCLUDE nlohmann/json.hpp HINTS "${deps}/include" REQUIRED)
find_path(KERNSHIP_XXHASH_INCLUDE xxhash.h HINTS "${deps}/include" REQUIRED)
find_path(KERNSHIP_CUDA_INCLUDE cuda.h
  HINTS "${deps}/targets/x86_64-linux/include" "${deps}/include" REQUIRED)
find_path(KERNSHIP_ORT_INCLUDE core/session/onnxruntime_c_api.h
  HINTS "${deps}/include/onnxruntime" REQUIRED)
