// A libcuda and a libcublas that only note what they are told, as text. Behind them lies no GPU,
// but ahead of them are NVIDIA's real bindings and our real declarations. The GPU is like an H100.

#include <dlfcn.h>
#include <cstdio>
#include <cstring>

struct Attribute { int id, padding; unsigned value[16]; };
struct Config { unsigned grid[3], block[3], shared; void* stream; Attribute* attributes; unsigned count; };

extern "C" {
char told[256];
int quiet;  // a benchmark sets it

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  return 0;
}

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "stub"), 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = told, 0; }
int cuCtxPushCurrent(void*) { return 0; }
int cuCtxPopCurrent(void** context) { return *context = told, 0; }
int cuModuleGetFunction(void** function, void*, const char*) { return *function = told, 0; }
int cuFuncSetAttribute(void*, int, int) { return 0; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  // The multiprocessors, the major and minor capability, shared memory, and else a feature
  *value = attribute == 16 ? 132 : attribute == 75 ? 9 : attribute == 76 ? 0 : attribute == 97 ? 232448 : 1;
  return 0;
}

int cuModuleLoadData(void** module, const char* image) {
  return *module = told, memcmp(image, "\177ELF", 4) ? 200 : 0;
}

int cuOccupancyMaxActiveClusters(int* count, void*, const Config* config) {
  return *count = 120 / config->attributes[0].value[0], 0;
}

int cuLaunchKernelEx(const Config* c, void*, char** parameters, void**) {
  const Attribute attribute = c->count ? c->attributes[0] : Attribute{};
  if (!quiet)
    snprintf(told, sizeof told, "grid %u %u, block %u, shared %u, stream %p, attribute %d = %u: %.8s",
             c->grid[0], c->grid[1], c->block[0], c->shared, c->stream, attribute.id,
             attribute.value[0], parameters[0]);
  return 0;
}

int cublasSetMathMode(void*, int) { return 0; }

int cublasGemmEx(void* handle, int a_op, int b_op, int m, int n, int k, const float* alpha,
                 const void* a, int a_type, int lda, const void* b, int b_type, int ldb,
                 const float* beta, void* c, int c_type, int ldc, int compute, int algorithm) {
  if (!quiet)
    snprintf(told, sizeof told, "%p %d %d, %d %d %d, %g %p %d %d, %p %d %d, %g %p %d %d, %d %d", handle,
             a_op, b_op, m, n, k, *alpha, a, a_type, lda, b, b_type, ldb, *beta, c, c_type, ldc,
             compute, algorithm);
  return 0;
}
}
