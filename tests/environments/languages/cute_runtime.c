// Takes the place of CuTe DSL's runtime library, so that its own host code runs without a GPU.
#include <stddef.h>
#include <string.h>

int (*on_launch)(void* config, void* kernel, void** parameters);

int _cudaLaunchKernelEx(void* config, void* kernel, void** parameters) {
  return on_launch(config, kernel, parameters);
}

// A library is its image, and a kernel is its library and its name.
struct Kernel {
  const char* image;
  char name[1024];
};

int _cudaLibraryLoadData(const char** library, const char* image) {
  *library = image;
  return 0;
}

int _cudaLibraryGetKernel(struct Kernel** kernel, const char* library, const char* name) {
  static struct Kernel kernels[1024];
  static size_t count;
  if (count == 1024 || strlen(name) >= sizeof kernels->name) return 1;
  *kernel = &kernels[count++];
  (*kernel)->image = library;
  strcpy((*kernel)->name, name);
  return 0;
}

static int answer(int* result, int value) {
  *result = value;
  return 0;
}

int _cudaGetDevice(int* device) { return answer(device, 0); }
int _cuKernelGetAttribute(int* value) { return answer(value, 0); }
int _cudaDeviceGetAttribute(int* value, int which) {
  return answer(value, which == 16 ? 132 : 232448);
}

int cuda_dialect_init_library_once(void** state, int (*init)(void**), int (*load)(void**, int)) {
  return *state ? 0 : init(state) || load(state, 0);
}

int _cudaSetDevice(void) { return 0; }
int _cudaFuncSetAttribute(void) { return 0; }
int _cudaKernelSetAttributeForDevice(void) { return 0; }
void cuda_dialect_unload_library_once(void) {}
void CuteDSLRT_TVMFFISetRaisedCudaError(void) {}

// LLVM narrows a bfloat16 that it has widened. The result is the low half of a float register.
float __truncsfbf2(float value) {
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  bits >>= 16;
  memcpy(&value, &bits, sizeof bits);
  return value;
}
